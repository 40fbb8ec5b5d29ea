def hook(name, function, critical=False):
    """Middleware with one hook."""
    return type("Hook", (), {name: staticmethod(function), "critical": critical})()

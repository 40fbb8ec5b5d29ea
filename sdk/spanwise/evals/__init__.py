"""Run cases, score their traces, and gate on the result. docs/evals.md walks through it."""

from spanwise.evals.cases import Case
from spanwise.evals.evaluating import evaluate
from spanwise.evals.judging import judge
from spanwise.evals.report import Report, Result
from spanwise.evals.scorers import Score
from spanwise.evals.scoring import score

__all__ = ["Case", "Report", "Result", "Score", "evaluate", "judge", "score"]

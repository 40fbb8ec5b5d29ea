"""One file for each dialect. Each defines `DIALECT`, and is found without being listed anywhere."""

"""Has moved."""


def quieten_libraries() -> None:
    """`claim_process` does this."""

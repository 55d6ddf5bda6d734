"""What reknit watches for in a script, so that it never trains wrongly in silence.

A certain mistake raises `UsageError`. A pattern that may be intentional gets one warning.
"""


def is_review_step(number: int) -> bool:
    """Checks that read all the weights run in steps 1, 2, 4, 8 and so on, and then in every 256th."""
    return number.bit_count() == 1 or number % 256 == 0

"""Wording that the coordinator's messages share with everything else that a person reads."""


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")

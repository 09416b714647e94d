"""Which back end runs a call."""


def backend_info() -> dict[str, object]:
    """What is in use."""
    return {"cpu": "reference"}


def is_fused(backend: str) -> bool:
    if backend not in ("auto", "fused", "reference"):
        raise ValueError(f"backend must be 'auto', 'fused' or 'reference'; got {backend!r}")
    return False

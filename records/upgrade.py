"""Reads the manifests of earlier formats as the present one. No stored file is changed."""

from typing import Any


def upgraded(data: dict[str, Any], version: int) -> dict[str, Any]:
    """A manifest's JSON of format `version`, as the present format would have it."""
    if version < 3:
        origin = dict(data["origin"])
        ledger = data["ledger"] | {"filtered_by": origin.pop("filtered_by", {})}
        if origin.get("appended_to") or origin.get("action") in ("append", "replace"):
            origin["appends"] = True
        if "partitioning" in data:  # Its rows go on coming in the order that they did.
            data = data | {"partitioning": data["partitioning"] | {"is_natural": False}}
        data = {"events": []} | data | {"ledger": ledger, "origin": origin}
    return data

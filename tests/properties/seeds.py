"""Each property is checked on numbered random cases. PROPERTY_SEEDS=first:end picks others than CI's."""

import os


def seeds(quick):
    first, end = map(int, os.environ.get("PROPERTY_SEEDS", f"0:{quick}").split(":"))
    return range(first, end)

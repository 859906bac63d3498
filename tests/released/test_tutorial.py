"""The first release's scheduling tutorial, word for word. Never edit tutorial.txt: users have copied it."""

from pathlib import Path

import fuser


def test_the_released_tutorial_runs():
    with fuser.profile() as profile:
        exec(Path(__file__).with_name("tutorial.txt").read_text(), {})  # it checks its own results
    assert len(profile.launches) == 4

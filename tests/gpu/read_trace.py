"""Prints what a trace has of each rank's calls on its GPU, and fails if two groups overlap."""

import json
import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path

events = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
for track in (it for it in events if it["args"].get("name") == "communicator 0 on the GPU"):
    place = track["pid"], track["tid"]
    calls = [it for it in events if it["ph"] != "M" and (it["pid"], it["tid"]) == place]
    ended = [it for it in calls if it["ph"] == "X"]
    for earlier, later in pairwise(sorted({(it["ts"], it["ts"] + it["dur"]) for it in ended})):
        assert earlier[1] <= later[0], (earlier, later)
    counts = ", ".join(
        f"{n} {name}" for name, n in sorted(Counter(it["name"] for it in ended).items())
    )
    last = ended[-1]
    print(
        f"rank {track['pid'] - 1}: {counts}, {len(calls) - len(ended)} open;",
        f"the last took {last['dur']:.0f} us, and ended at {last['ts'] + last['dur']:.0f}",
    )

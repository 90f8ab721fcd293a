"""`python -m tests.check_schemas FOLDER` runs one draft's folder of the JSON Schema Test Suite.

It fails if an invalid value is accepted with no keyword named as relaxed, or a schema that some value fits is refused.
"""

import json
import sys
from collections import Counter
from pathlib import Path

import unspool
from tests.support.grammars import accepts, compiled

if __name__ == "__main__":
    counts, named = Counter(), Counter()
    for path in sorted(Path(sys.argv[1]).glob("*.json")):
        for group in json.loads(path.read_text()):
            schema = {"allOf": [group["schema"]]} if isinstance(group["schema"], bool) else group["schema"]
            try:
                constraint, relaxed = compiled(json_schema=schema)
            except unspool.OptionError as error:
                outcome = (
                    "FAULT: refused" if any(case["valid"] for case in group["tests"]) else "refused, as nothing fits"
                )
                detail = str(error)
            else:
                wrong = [
                    c["data"]
                    for c in group["tests"]
                    if not c["valid"] and accepts(constraint, json.dumps(c["data"], ensure_ascii=False))
                ]
                outcome, detail = "relaxed" if relaxed else "FAULT: accepted silently" if wrong else "enforced", wrong
                named.update(relaxed)
            counts[outcome] += 1
            if outcome.startswith("FAULT"):
                print(f"{path.stem}, {group['description']}: {outcome}: {detail!s:.200}", flush=True)
    print(dict(counts), "\nRelaxed:", dict(named))
    sys.exit(any(outcome.startswith("FAULT") for outcome in counts))

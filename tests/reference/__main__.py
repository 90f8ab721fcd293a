from tests.reference import PUBLIC, ROOT
from tests.reference.files import DERIVED
from tests.reference.public import public_names

for name, write in DERIVED.items():
    (ROOT / name).write_text(write())
PUBLIC.write_text("\n".join(sorted(public_names() | set(PUBLIC.read_text().splitlines()))) + "\n")

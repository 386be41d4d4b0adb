import numpy as np

from trimtab.columnar.column import Column
from trimtab.columnar.hashing import hash_ids
from trimtab.protocol.events import encode_ids


def test_equal_ids_of_different_types_have_one_hash():
    assert len(set(hash_ids(encode_ids([17, "17", 17.0, b"17", np.int64(17)])))) == 1


def test_equal_classes_of_different_types_have_one_name():
    classes = Column.from_values([1, 1.0, "1", " 1.0", True, "TRUE"]).to_classes()
    assert {classes.categories[code] for code in classes.codes} == {"1"}

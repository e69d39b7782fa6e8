"""An approval says which structures a hospital lacks, and fixes what its aliases mean for the masks."""

import numpy as np
from PIL import Image

from dopafed_common.data.categories import PRESENT, UNKNOWN
from lone_node import LoneNode, write_table


def test_an_approval_tells_an_absent_structure_from_one_that_is_not_delineated(tmp_path, tiny_backbone):
    data = write_table(tmp_path / "scans", "1.png,p,leber.png", "2.png,q,none", header="file,patient,mask")
    Image.fromarray(np.eye(8, dtype=bool)).save(data / "leber.png")
    node = LoneNode(tmp_path / "home")
    node.add(data, "--task", "segmentation", "--alias", "Leber=liver", cap=20)
    study = {"task": "segmentation", "classes": ["liver", "tumour"]}
    study |= {"model__name": str(tiny_backbone), "model__image_size": 32}
    said = node.approve(data, **study).err
    assert ("No mask shows tumour" in said, "No mask shows liver" in said) == (True, False)
    assert [file.target for file in node.frozen().values()] == [[PRESENT, PRESENT]] * 2
    node.close()
    said = node.approve(data, "--alias", "tumour=unknown", **study).err
    assert ("2 of 2 examples do not delineate tumour" in said, "No mask shows" in said) == (True, False)
    assert [file.target for file in node.frozen().values()] == [[PRESENT, UNKNOWN]] * 2

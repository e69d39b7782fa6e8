"""A simulation's scores of each site's own models, at home and on the other sites' patients."""

import numpy as np

from dopafed_client.adaptation.models import adapter_for, own_models
from dopafed_common.reports.adaptation import OwnModels, by_hospital
from finished import random_classifier
from hand_made import head


def test_a_model_that_only_suits_its_own_site_shows_as_such_at_the_other():
    shared, random = random_classifier(head(), ["x", "y"]), np.random.default_rng(0)

    def examples(sites):
        """The first feature tells the classes apart, in opposite ways at the two sites."""
        labels, features = np.arange(len(sites)) % 2, random.normal(0, 0.02, (len(sites), 20)).astype(np.float32)
        features[:, 0] = np.where((labels == 1) == (sites == "north"), 1, -1)
        return adapter_for(shared).examples(features, features, labels.tolist(), np.arange(len(sites)))

    names = np.array(["north", "south"])
    hospitals, sites = [(str(name), examples(np.repeat(name, 40))) for name in names], np.repeat(names, 20)
    found = own_models(shared, hospitals, examples(sites), {str(name): sites == name for name in names})
    assert [(found.hospitals[name].alone, found.away[name].alone) for name in names] == [(1, 0), (1, 0)]
    assert found.away["north"].shared == found.hospitals["south"].shared
    assert [caption.split(", on ")[1] for caption, _ in by_hospital(found)] == [
        "its own test images",
        "the other sites' test images",
    ]
    assert OwnModels.checked(found.encoded(), "It") == found
    assert not own_models(shared, hospitals, examples(sites), None).away

import torch

from fedkeel import Site
from tests.builders import ROOT
from tests.digits import EXAMPLE, example, load_network
from tests.local import in_process


def test_the_example_scores_at_least_95_percent_on_images_that_no_site_trained_on(tmp_path):
    assert in_process.play(ROOT / "examples/digits", tmp_path).phase == "Succeeded"
    config = EXAMPLE.spec.learner.config
    splits = [
        example.split(Site(name="", index=i, count=4, seed=EXAMPLE.spec.seed, config=config))
        for i in range(4)
    ]
    images, labels = (torch.cat(parts) for parts in zip(*(test.tensors for _, test in splits), strict=True))
    accuracy = (load_network(tmp_path / "last.safetensors")(images).argmax(1) == labels).float().mean()
    assert accuracy >= 0.95
    load_network(tmp_path / "best.safetensors")
    assert sum(len(part) for split in splits for part in split) == 1797
    for train, _ in splits:
        counts = train.tensors[1].bincount()
        assert counts.max() > 4 * counts.min()

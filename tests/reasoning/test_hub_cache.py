"""A cache that holds only some of a data set's files is never taken as whole."""

import huggingface_hub
import pytest

from triga import UserError, pretrained

COMMIT = "0" * 40


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The folder of a data set in a cache that another program has begun to fill. The hub is out of reach."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "datasets--some--sums"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    (folder := repository / "snapshots" / COMMIT).mkdir(parents=True)
    (folder / "train-00000-of-00002.parquet").touch()
    return folder


def fetch(*allow):
    return pretrained.fetch("data.train", "some/sums", kind="dataset", allow=allow)


def test_the_rest_is_fetched_where_the_hub_can_be_reached(snapshot, monkeypatch):
    def download(name, local_files_only=False, **options):
        if not local_files_only:
            (snapshot / "train-00001-of-00002.parquet").touch()
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert len(list(fetch("cached_data").iterdir())) == 2


def test_without_the_hub_a_gap_is_refused_and_so_is_a_doubt(snapshot):
    with pytest.raises(UserError, match="has only 1 of the 2 files train-"):
        fetch()
    (snapshot / "train-00001-of-00002.parquet").touch()
    with pytest.raises(UserError, match="nothing shows that the cached copy has all its files"):
        fetch()
    assert fetch("cached_data") == snapshot

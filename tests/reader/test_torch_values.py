"""Values on their way from PyTorch and Pillow, and back."""

import ml_dtypes
import numpy as np
import pytest
from PIL import Image

import shardmill
from shardmill.images import DecodeImages, decode_image
from tests.building import column, types_of
from tests.transforms.pictures import encoded, picture

torch = pytest.importorskip("torch")


class Pictures(torch.utils.data.Dataset):
    """It never raises IndexError, so only its length ends it."""

    def __len__(self):
        return 3

    def __getitem__(self, at):
        half = torch.full([2], at / 2, dtype=torch.bfloat16, requires_grad=True)
        return {"image": picture(seed=at), "half": half}


def test_a_map_style_dataset_of_pillow_images_and_bfloat16_is_saved(tmp_path):
    dataset = shardmill.save(Pictures(), tmp_path / "rows")
    assert column(dataset, "image") == [np.asarray(picture(seed=at)).tolist() for at in range(3)]
    assert types_of(dataset)["half"] == "bfloat16 [2]"
    columns = {"image": [picture()] * 2, "half": torch.ones(2, dtype=torch.bfloat16)}
    types = types_of(shardmill.save(columns, tmp_path / "columns"))
    assert types == types_of(dataset) | {"half": "bfloat16"}


def test_unusual_dtypes_arrive_as_tensors(tmp_path):
    from shardmill.torch import StreamingDataset

    dtypes = {"bfloat16": ml_dtypes.bfloat16, "uint16": np.uint16, "uint64": np.uint64}
    data = {f"{n} {rank}": np.full([2] * rank, 3, dtypes[n]) for n in dtypes for rank in (1, 2)}
    dataset = shardmill.save(data, tmp_path / "out")
    for source, size in [
        (dataset.rows(), 2),
        (StreamingDataset(dataset), 2),
        (StreamingDataset(dataset, batch_size=2), None),
    ]:
        (batch,) = torch.utils.data.DataLoader(source, batch_size=size)
        for name, values in data.items():
            assert (str(batch[name].dtype), batch[name].tolist()) == (
                f"torch.{values.dtype}",
                values.tolist(),
            )


def test_loader_workers_decode_images_after_a_peek(tmp_path):
    from shardmill.torch import StreamingDataset

    dataset = shardmill.save(
        {"image": [encoded(picture(seed=n)) for n in range(4)]}, tmp_path / "o"
    )
    stream = StreamingDataset(dataset, batch_size=2, map=DecodeImages(8))
    first = next(iter(stream))["image"]
    batches = list(torch.utils.data.DataLoader(stream, batch_size=None, num_workers=1, timeout=60))
    assert [batch["image"].shape for batch in batches] == [(2, 8, 8, 3)] * 2
    assert (batches[0]["image"].numpy() == first).all()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"size": [20, 31]},
        {"size": [120, 7], "method": "lanczos", "channels": 4},
        {"size": [20, 31], "resize": "crop", "method": "bicubic", "channels": 1},
        {"size": [9, 14], "resize": "pad", "background": [9, 99, 200]},
        {"size": [20, 31], "resize": "pad", "method": "nearest", "channels": 4},
    ],
)
@pytest.mark.slow
def test_numpy_elements_get_the_pixels_that_tensorflow_gives(options):
    files = [encoded(picture(90, 70), "JPEG", orientation=number) for number in range(1, 9)]
    files += [encoded(picture().convert(mode)) for mode in ("P", "L", "RGBA")]
    files += [encoded(picture(), kind) for kind in ("WEBP", "BMP", "GIF")]
    files.append(encoded(Image.merge("RGBA", [*picture().split(), picture(seed=1).convert("L")])))
    files.append(encoded(Image.fromarray(np.asarray(picture(), np.uint16)[..., 0] * 200)))
    found = DecodeImages(**options)({"image": np.array(files, object)})["image"]
    for content, pixels in zip(files, found, strict=True):
        expected = decode_image(content, **options).numpy()
        assert (pixels.dtype, pixels.shape) == (np.uint8, expected.shape)
        assert (pixels == expected).all()

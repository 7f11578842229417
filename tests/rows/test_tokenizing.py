import itertools
import json
import re
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import shardmill
from shardmill import ShardmillError
from shardmill.rows.maps.encoding import Encoder
from tests.building import build_data, column

NAMES = ["openai-community/gpt2", "google-t5/t5-small", "google-bert/bert-base-uncased"]
BITS = [
    *" \n\t\u00a0\u3000\u0301\0\U0010fffdé中😀.,;:!?()\"'-_0",
    "  ",
    "a",
    "The",
    "'s",
    "n't",
    "<|endoftext|>",
    "[SEP]",
    "<mask>",
]


def tiny(path, words="a b c"):
    tokenizer = Tokenizer(
        models.WordLevel({w: n for n, w in enumerate(["?", *words.split()])}, "?")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(2)
    tokenizer.save(str(path))
    return str(path)


def with_marks_once(tokenizer, text, special):
    """The library's ids, less an end mark that the text has itself. No text of BITS has a start."""
    marked, own = (tokenizer.encode(text, add_special_tokens=s).ids for s in (special, False))
    return marked[:-1] if marked != own and own[-1:] == marked[-1:] else marked


def encoded(tokenizer, *texts, special=True):
    encoder = Encoder(tokenizer.to_str().encode(), special_tokens=special)
    offsets, ids = encoder.encode(pa.array(texts, pa.large_string()))
    return [ids[a:b].tolist() for a, b in itertools.pairwise(offsets)]


def byte_pairs(vocabulary, merges=(), **options):
    tokenizer = Tokenizer(models.BPE(vocabulary, list(merges), **options))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tokenizer


@pytest.mark.parametrize("cutter", [pre_tokenizers.ByteLevel(False), pre_tokenizers.Whitespace()])
def test_a_text_that_has_its_marks_gets_no_second_ones(cutter):
    tokenizer = byte_pairs({"<s>": 0, "</s>": 1, "x": 2})
    tokenizer.pre_tokenizer = cutter
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    assert encoded(tokenizer, "x", "<s>x", "x</s>", "<s>x</s>") == [[0, 2, 1]] * 4
    assert encoded(tokenizer, "", "x<s>x") == [[0, 1], [0, 2, 0, 2, 1]]
    assert encoded(tokenizer, "x", "<s>x", special=False) == [[2], [0, 2]]


@pytest.mark.parametrize(
    "vocabulary", [{"a": 0, "b": 1, "Ġ": 2, "c": 4}, {"b": 0, "Ġ": 1, "c": 2}], ids=["hole", "no a"]
)
def test_an_odd_vocabulary_gives_the_librarys_ids(vocabulary):
    tokenizer, texts = byte_pairs(vocabulary), ["b c cb", "cc a"]
    assert encoded(tokenizer, *texts) == [tokenizer.encode(text).ids for text in texts]


def test_dropout_is_turned_off():
    tokenizer = byte_pairs({"a": 0, "b": 1, "ab": 2}, [("a", "b")], dropout=0.5)
    assert encoded(tokenizer, "ab" * 50) == [[2] * 50]


@pytest.mark.slow
def test_the_manuals_chat_recipe_gives_a_conversation_one_start_mark(tmp_path):
    tokenizer = Tokenizer.from_file(path := tiny(tmp_path / "t.json", "<s> hi bye"))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(path)
    page = (Path(__file__).parents[2] / "docs" / "language.md").read_text()
    code, spec = re.findall(r"(?s)```\w+\n(.*?)```", page.partition("## Chat")[2])[:2]
    (tmp_path / "chat.py").write_text(code)
    (tmp_path / "spec.yaml").write_text(spec.replace("openai-community/gpt2", path))
    (tmp_path / "chats.jsonl").write_text('{"prompt": "hi", "answer": "bye"}\n')
    (row,) = shardmill.build(tmp_path / "spec.yaml", tmp_path / "out").rows()
    assert (row["ids"][:3].tolist(), row["loss_mask"][:3].tolist()) == ([1, 2, 3], [0, 0, 1])


@pytest.mark.slow
def test_two_tokenizers_in_a_mixture_are_blamed_on_their_ids(tmp_path):
    def build(words):
        entry = {"tokenizer": tiny(tmp_path / f"{words}.json", words)}
        return build_data(tmp_path, {"text": ["a b"]}, map=entry, pack=pack)

    pack = {"features": "ids", "length": 3}
    mixture = shardmill.mix({build("a b"): 1, build("b a"): 1})
    with pytest.raises(ShardmillError, match='ids of "ids" stand for other.*one tokenizer'):
        mixture.batches(steps=1)
    assert len(list(mixture.batches(steps=1, features=["segment_ids", "positions"]))) == 1


def test_a_dataset_that_is_built_from_a_tokenized_one_knows_its_tokenizer(tmp_path):
    def packed(words):
        entry = {"tokenizer": tiny(tmp_path / f"{words}.json", words)}
        first = build_data(tmp_path, {"text": ["a b"]}, map=entry)
        spec = {"source": first.directory, "pack": {"features": "ids", "length": 2}}
        return shardmill.build(spec, tmp_path / words)

    first, second = packed("a b"), packed("b a")
    assert second.decode("ids", column(second, "ids")[0]) == "a b"
    with pytest.raises(ShardmillError, match='ids of "ids" stand for other'):
        shardmill.mix({first: 1, second: 1}).batches(steps=1)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*NAMES, "FacebookAI/roberta-base"])
@pytest.mark.parametrize("special", [True, False])
def test_any_text_gets_the_librarys_ids(name, special):
    with open(path := hf_hub_download(name, "tokenizer.json"), "rb") as file:
        ours, theirs = Encoder(file.read(), special_tokens=special), Tokenizer.from_file(path)

    @settings(max_examples=300)
    @given(
        st.lists(st.lists(st.sampled_from(BITS), max_size=12).map("".join), min_size=1, max_size=4)
    )
    def check(texts):
        offsets, ids = ours.encode(pa.array(texts, pa.large_string()))
        found = [ids[a:b].tolist() for a, b in itertools.pairwise(offsets)]
        assert found == [with_marks_once(theirs, text, special) for text in texts]

    check()


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_real_text_is_tokenized_by_a_models_name(tmp_path, data, name):
    spec = {"source": str(data / "imdb" / "imdb_small_with_labels.txt"), "map": {"tokenizer": name}}
    dataset, theirs = shardmill.build(spec, tmp_path / "out"), Tokenizer.from_pretrained(name)
    ids = column(dataset, "ids")
    assert ids == [theirs.encode(text).ids for text in column(dataset, "text")]
    assert dataset.decode("ids", ids[:3]) == theirs.decode_batch(ids[:3])
    assert dataset.num_ids("ids") == len(dataset.vocabulary("ids")) == theirs.get_vocab_size()


@pytest.mark.slow
def test_the_stored_tokenizer_serves_appends_and_decoding(tmp_path):
    spec = {"map": {"tokenizer": tiny(tmp_path / "t.json"), "from": "t", "to": "n"}}
    shardmill.build(spec, tmp_path / "out", data={"t": ["a b c", None]})
    tiny(tmp_path / "t.json", "c b a")
    shardmill.build(spec, tmp_path / "out", data={"t": ["a"]}, append=True)
    (tmp_path / "t.json").unlink()
    shardmill.build(spec, tmp_path / "out", data={"t": ["", "c x"]}, append=True)
    dataset = shardmill.open(shutil.move(tmp_path / "out", tmp_path / "moved"))
    assert column(dataset, "n") == [[1, 2, 3], None, [1], [], [3, 0]]
    assert (dataset.decode("n", [[1, 2], [3]]), dataset.decode("n", 2)) == (["a b", "c"], "b")


@pytest.mark.slow
def test_ids_keep_their_tokenizer_through_pack_and_steps_that_keep_ids(tmp_path):
    transforms = {"short": {"from": "ids", "steps": [{"truncate": 2}]}, "ids": [{"hash_bucket": 2}]}
    spec = {
        "map": {"tokenizer": tiny(tmp_path / "t.json")},
        "pack": {"features": "ids", "length": 3},
    }
    dataset = build_data(tmp_path, {"text": ["a b", "c"]}, transforms=transforms, **spec)
    assert dataset.decode("short", column(dataset, "short")) == ["a b"]
    with pytest.raises(ShardmillError, match='no vocabulary "ids"'):
        dataset.decode("ids", [1])


@pytest.mark.slow
def test_mistakes_are_named(tmp_path):
    (tmp_path / "bad.json").write_text(json.dumps({"a": 1}))
    for entry, message in [
        ({"tokenizer": str(tmp_path / "none.json")}, "can't be read: No such file"),
        ({"tokenizer": str(tmp_path / "bad.json")}, "is not a tokenizer.json"),
        ({"tokenizer": tiny(tmp_path / "t.json"), "from": "n"}, "needs one text a row"),
        ({"tokenizer": "t.json", "function": "f.py:f"}, "a `function` or a `tokenizer`"),
    ]:
        with pytest.raises(ShardmillError, match=message):
            build_data(tmp_path, {"text": ["a"], "n": [1]}, map=entry)


@pytest.mark.slow
def test_a_users_map_or_a_new_split_never_gives_ids_a_wrong_meaning(tmp_path):
    def shifted(table):
        return {"ids": [[n + 1 for n in ids] for ids in table["ids"].to_pylist()]}

    first, second = ({"tokenizer": tiny(tmp_path / f"{n}.json", n)} for n in ("a b", "b a"))
    changed = build_data(tmp_path, {"text": ["a b"]}, map=[first, shifted])
    with pytest.raises(ShardmillError, match='no vocabulary "ids"'):
        changed.decode("ids", [1])
    shardmill.build({"map": second}, tmp_path / "other", data={"text": ["a b"]})
    other = shardmill.save([{"text": "b", "ids": [1]}], tmp_path / "other", split="test")
    assert other.decode("ids", [1]) == "b"
    with pytest.raises(ShardmillError, match="stand for other tokens"):
        shardmill.mix({changed: 1, other: 1}).batches(steps=1)


@pytest.mark.slow
def test_a_separator_past_the_tokenizers_ids_is_counted(tmp_path):
    pack = {"features": "ids", "length": 3, "separator": 4}
    spec = {
        "map": {"tokenizer": tiny(tmp_path / "t.json")},
        "transforms": {"ids": [{"cast": "int32"}]},
    }
    dataset = build_data(tmp_path, {"text": ["a b"]}, pack=pack, **spec)
    assert (dataset.num_ids("ids"), dataset.decode("ids", column(dataset, "ids"))) == (5, ["a b"])

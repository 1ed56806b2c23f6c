"""`--prompt`, `--chat` and `--prompt-length`, and pictures with their prompts."""

import json
import shutil

import deployments
import pytest
import torch
import transformers
import vision_folders as vision

from graphcheck.errors import InputError
from graphcheck.loading import models
from graphcheck.options import Options
from graphcheck.results import Gap

TEMPLATE = "island {{ messages[0].content }}{% if add_generation_prompt %} noon rained{% endif %}"
PICTURE = " ".join(["<image>"] * 16)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompting")
    vision.saved("llava", folder / "llava")
    shutil.copytree(deployments.llama(folder / "plain"), folder / "chat")
    (folder / "chat/chat_template.jinja").write_text(TEMPLATE)
    for name in ("plain", "llava"):
        shutil.copytree(folder / name, folder / f"bare-{name}", ignore=shutil.ignore_patterns("tok*", "pro*"))
    (folder / "pictures").mkdir()
    vision.picture().save(folder / "pictures/a.png")
    vision.picture(seed=1).save(folder / "pictures/B.JPG")
    (folder / "texts.txt").write_text("the ferry left\nit\n")
    (folder / "pairs.tsv").write_text("the ferry\tat dawn\n")
    torch.save({"input_ids": torch.tensor([[4, 5]])}, folder / "tokens.pt")
    return folder


@pytest.fixture
def read(made):
    def read(name, given=None, **options):
        """Return each sample as its words, or its gap."""
        subject = models.from_objects(f"hf:{made / name}", given, Options(**options))
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(made / name)
        texts = []
        for item in (*subject.gaps, *subject.samples, *(subject.more() if subject.more else ())):
            if isinstance(item, Gap):
                texts.append(item)
            else:
                texts.append(" ".join(tokenizer.convert_ids_to_tokens(item.kwargs["input_ids"][0].tolist())))
        return texts

    return read


def test_each_text_becomes_a_users_turn(read, made):
    assert read("chat", prompt="at dawn") == ["at dawn"]
    turns = ["island the ferry left noon rained", "island it noon rained"]
    assert read("chat", inputs=made / "texts.txt", chat=True) == turns


def test_a_prompt_is_filled_before_its_text_and_inside_the_template(read):
    (words,) = map(str.split, read("chat", prompt="ferry left", chat=True, prompt_length=50))
    assert (len(words), words[0], words[-4:]) == (50, "island", ["ferry", "left", "noon", "rained"])
    assert "<unk>" not in words and len(set(words)) > 10  # equal tokens would hide which of them are seen


def test_a_long_text_is_cut_and_its_template_kept(read):
    assert read("chat", prompt="the ferry left at dawn", chat=True, prompt_length=5) == [
        "island the ferry noon rained"
    ]
    assert read("chat", prompt="ferry " * 99, chat=True) == [f"island {'ferry ' * 61}noon rained"]


def test_a_model_without_a_tokenizer_gets_random_tokens_of_that_length(made):
    (sample,) = models.load(f"hf:{made / 'bare-plain'}", Options(prompt_length=50)).samples
    assert {tuple(tensor.shape) for tensor in sample.kwargs.values()} == {(1, 50)}
    sample = next(models.load(f"hf:{made / 'bare-llava'}", Options(prompt_length=50)).with_a_picture())
    ids = sample.kwargs["input_ids"]
    assert (ids.shape, int((ids == vision.IMAGE).sum())) == ((1, 50), 16)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("plain", {"chat": True}, "comes with none"),
        ("plain", {"chat": True, "inputs": "texts.txt"}, "^--chat needs a chat template"),
        ("plain", {"prompt_length": 65}, "ends after 64 tokens"),
        ("plain", {"prompt_length": 0}, "1 or more"),
        ("plain", {"prompt": " "}, "give one text"),
        ("plain", {"prompt": "it", "inputs": "texts.txt"}, "--prompt goes alone"),
        ("plain", {"prompt_length": 9, "inputs": "tokens.pt"}, "is for prompts"),
        ("chat", {"chat": True, "inputs": "pairs.tsv"}, "not for pairs"),
        ("chat", {"chat": True, "prompt_length": 3}, "leave no room"),
        ("bare-plain", {"prompt": "it"}, "Cannot load the text processor"),
    ],
)
def test_an_option_that_cannot_act_is_refused(made, name, options, message):
    with pytest.raises(InputError, match=message):
        given = {"inputs": made / options["inputs"]} if "inputs" in options else {}
        models.load(f"hf:{made / name}", Options(**options | given))


def test_pictures_get_the_usual_prompt_or_the_users(read, made):
    assert read("llava", inputs=made / "pictures") == [f"{PICTURE} describe this picture ."] * 2
    one = made / "pictures/a.png"
    assert read("llava", inputs=one, prompt="what is <image> ?") == [f"what is {PICTURE} ?"]
    assert read("llava", inputs=one, prompt="what", chat=True) == [f"user : {PICTURE} what assistant :"]
    assert read("llava", inputs=one, prompt="what is it", prompt_length=17) == [f"{PICTURE} what"]
    assert read("llava", prompt="what", chat=True) == ["user : what assistant :"]


LLAVAS = {"image": "pictures/a.png", "conversations": [{"from": "human", "value": "<image>\nwhat is it"}]}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "t.csv",
            "\ufeffID;Image Path;Answer;Question\r\n7;pictures\\a.png;the ferry at dawn;what is it\r\n\r\n",
        ),
        ("t.tsv", "what is it\tpictures/B.JPG\n"),
        ("t.jsonl", json.dumps({"file_name": "pictures/a.png", "text": "what is it"})),
        ("t.json", json.dumps([LLAVAS])),
    ],
)
def test_a_table_gives_pictures_with_their_prompts(read, made, name, content):
    (made / name).write_text(content, encoding="utf-8", newline="")
    assert read("llava", inputs=made / name) == [f"{PICTURE} what is it"]


def test_a_row_may_have_no_picture_or_several_and_a_missing_one_is_a_gap(read, made):
    rows = [{"images": names, "prompt": "it"} for names in ([], ["pictures/a.png"] * 2, ["lost.png"])]
    (made / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    none, two, lost = read("llava", inputs=made / "rows.jsonl")
    assert (none, two, lost.what) == ("it", f"{PICTURE} {PICTURE} it", "rows.jsonl:3")


def test_python_gives_paths_or_images_with_their_prompts(read, made):
    path = made / "pictures/a.png"
    given = [(path, "it"), (str(path), "it"), {"image": vision.picture(), "text": "it"}]
    assert read("llava", given) == [f"{PICTURE} it"] * 3
    assert read("llava", (path, "it")) == read("llava", vision.picture(), prompt="it") == [f"{PICTURE} it"]


def test_a_subfolder_locates_the_processor_and_its_template(made):
    options = Options(inputs=made / "pictures/a.png", chat=True, arg={"subfolder": "llava"})
    assert models.load(f"hf:{made}", options).samples[0].kwargs["pixel_values"].shape == (1, 3, 16, 16)

"""`--inputs` as images, sound, lines of text and folders of them."""

import json
import wave

import numpy as np
import onnx
import pytest
import soundfile
import torch
from PIL import Image

from graphcheck.errors import InputError
from graphcheck.loading import hooks, media, models
from graphcheck.options import Options
from graphcheck.results import Gap

CONV = """
import torch
def get_model(): return torch.nn.Conv2d(3, 2, 1).eval()
def get_inputs(): return torch.zeros(1, 3, 4, 6)
"""
SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "conv.py").write_text(CONV)
    (tmp_path / "data").mkdir()


def read(spec, inputs, preprocess=None, **options):
    given = hooks.Hooks(preprocess=preprocess)
    subject = models.from_objects(spec, None, Options(inputs=inputs, **options), given)
    return subject, [*subject.gaps, *subject.samples, *(subject.more() if subject.more else ())]


def names(items):
    return [f"no {item.what}" if isinstance(item, Gap) else item.name for item in items]


def picture(path, mode="RGB"):
    path.parent.mkdir(exist_ok=True)
    grey = Image.new("L", (20, 10), 51)
    (Image.new(mode, grey.size, 51 * 257) if mode == "I;16" else grey.convert(mode)).save(path)


def tone(rate):
    return 0.5 * np.sin(2 * np.pi * 200 * np.arange(rate // 4) / rate)


def test_a_folder_goes_in_natural_order_and_a_bad_file_is_a_gap(tmp_path):
    for name in ("b10.png", "B2.JPG", "sub/a.Png", "a.png"):
        picture(tmp_path / "data" / name)
    for name in ("0.png", "c.jpg", "._a.png", *(f"labels{n}.txt" for n in range(9))):
        (tmp_path / "data" / name).write_text("no image")
    (tmp_path / "data/sub/up").symlink_to(tmp_path / "data")
    subject, items = read("conv.py", "data")
    assert names(items) == ["no 0.png", "a.png", "B2.JPG", "b10.png", "no c.jpg", "sub/a.Png"]
    assert subject.total == 6 and "9 more, such as labels0.txt" in subject.notices[0]
    assert "made RGB, resized to 4 x 6" in subject.notices[1]
    assert names(read("conv.py", "data", samples=2)[1]) == ["no 0.png", "a.png", "B2.JPG"]


@pytest.mark.parametrize("mode", ["RGB", "L", "LA", "RGBA", "P", "I;16"])
def test_every_mode_of_image_gives_the_same_sample(tmp_path, mode):
    picture(tmp_path / "one.png", mode)
    subject, (sample,) = read("conv.py", "one.png")
    torch.testing.assert_close(sample.args[0], torch.full((1, 3, 4, 6), 0.2))
    assert subject.more is None


@pytest.mark.parametrize(
    ("declared", "shape"), [("float[n,1,5,7]", (1, 1, 5, 7)), ("uint8[2,5,7,3]", (2, 5, 7, 3))]
)
def test_images_fit_an_onnx_reference(tmp_path, declared, shape):
    text = f'<ir_version: 9, opset_import: ["" : 18]> g ({declared} a) => ({declared} b) {{b = Identity(a)}}'
    onnx.save(onnx.parser.parse_model(text), "m.onnx")
    picture(tmp_path / "data/a.png")
    assert read("m.onnx", "data")[1][0].kwargs["a"].shape == shape


@pytest.mark.parametrize(
    ("declared", "shape"), [("", (224, 224)), ("float[n,1,5,7]", (5, 7)), ("uint8[1,5,7,1]", (5, 7))]
)
def test_a_class_with_no_sample_gets_images_of_its_files_size(tmp_path, declared, shape):
    if declared:
        text = f'<ir_version: 9, opset_import: ["" : 18]> g ({declared} a) => (b) {{b = Identity(a)}}'
        onnx.save(onnx.parser.parse_model(text), "m.onnx")
    picture(tmp_path / "data/a.png")
    arg = {"in_channels": 1, "out_channels": 2, "kernel_size": 1}
    subject, (sample,) = read("torch.nn:Conv2d", "data", arg=arg, onnx="m.onnx" if declared else None)
    assert sample.args[0].shape == (1, 1, *shape) and "made grey" in subject.notices[0]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.wav", "preprocess"),
        ("a.txt", "preprocess"),
        ("a.dcm", "preprocess"),
        ("a.png", r"No sample.*a\.png"),
    ],
)
def test_a_folder_that_cannot_be_used_is_an_error(tmp_path, name, message):
    (tmp_path / "data" / name).write_text("words")
    with pytest.raises(InputError, match=message):
        read("conv.py", "data")


def test_preprocess_gets_the_path_of_any_kind_of_file(tmp_path):
    text = "def preprocess(path): return torch.full((3, 4, 6), float(path.read_text())).double().numpy()"
    (tmp_path / "conv.py").write_text(CONV + text)
    for name, content in {"1.raw": "7", "2.raw": "seven", "README.md": ""}.items():
        (tmp_path / "data" / name).write_text(content)
    sample, gap = read("conv.py", "data")[1]
    assert sample.args[0].equal(torch.full((1, 3, 4, 6), 7.0))
    assert gap.what == "2.raw" and "conv.py:5" in gap.why


def test_a_folder_of_arrays():
    np.save("data/1.npy", np.ones((3, 4, 6)))
    np.savez("data/2.npz", input=np.ones((1, 3, 4, 6), np.float32))
    np.savez("data/3.npz", a=np.ones(1), b=np.ones(1))
    items = read("conv.py", "data")[1]
    assert names(items) == ["1.npy", "2.npz", "no 3.npz"] and items[0].args[0].equal(items[1].args[0])


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"a b\n \xc3\xa9\n", ["p.txt:1", "p.txt:2"]),
        (b"\xef\xbb\xbfa b\r\n\r\n  \r\n \xc3\xa9", ["p.txt:1", "p.txt:4"]),
        (b"a b\r\r \xc3\xa9\r", ["p.txt:1", "p.txt:3"]),
    ],
)
def test_each_line_is_a_text_as_it_is(tmp_path, content, expected):
    (tmp_path / "p.txt").write_bytes(content)
    seen = []
    items = read("conv.py", "p.txt", lambda line: seen.append(line) or torch.zeros(1, 3, 4, 6))[1]
    assert names(items) == expected and seen == ["a b", " é"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_text_in_another_encoding_gets_one_message(tmp_path, encoding):
    (tmp_path / "data/a.txt").write_text("fine")
    (tmp_path / "data/p.txt").write_text("plain\ncafé\nnaïve\n", encoding=encoding)
    with pytest.raises(InputError, match=r"p\.txt is not UTF-8.*UTF-16 or cp1252"):
        read("conv.py", "data/p.txt", lambda line: torch.zeros(1))
    assert names(read("conv.py", "data", lambda line: torch.zeros(1, 3, 4, 6))[1]) == ["a.txt:1", "no p.txt"]


@pytest.mark.parametrize(
    ("name", "subtype"),
    [
        ("a.flac", "PCM_24"),
        ("a.MP3", "MPEG_LAYER_III"),
        ("a.wav", "ULAW"),
        ("a.wav", "ALAW"),
        ("a.ogg", "VORBIS"),
        ("a.ogg", "OPUS"),
        ("a.aiff", "PCM_16"),
    ],
)
def test_compressed_sound_gives_the_same_tone(tmp_path, name, subtype):
    soundfile.write(name, np.stack([1.5 * tone(16000), 0.5 * tone(16000)], axis=1), 16000, subtype)
    _, (sample,) = read("conv.py", name, lambda path: torch.from_numpy(media.read_sound(path, 16000)))
    np.testing.assert_allclose(sample.args[0].ravel()[500:-500], tone(16000)[500:-500], atol=0.04)


def test_a_damaged_mp3_is_not_said_to_be_missing(tmp_path):
    (tmp_path / "cut.mp3").write_bytes(b"junk" * 10)
    with pytest.raises(InputError, match=r"damaged.*no sound could be decoded"):
        media.read_sound(tmp_path / "cut.mp3", 16000)


@pytest.mark.parametrize(("suffix", "prefix"), [("flac", ""), ("m4a", "no ")])
def test_the_transcripts_of_librispeech_are_no_samples(tmp_path, suffix, prefix):
    files = ["19/198/19-198-0000.flac", f"19/198/19-198-0001.{suffix}", "103/1240/103-1240-0000.flac"]
    for name in files:
        path = tmp_path / "data" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, tone(16000), 16000, format="FLAC")
        path.with_name(f"{path.stem[:-5]}.trans.txt").write_text(f"{path.stem} SOME WORDS\n" * 9)
    for name in ("README.TXT", "SPEAKERS.TXT"):
        (tmp_path / "data" / name).write_text("words")
    items = read("conv.py", "data", lambda path: torch.from_numpy(media.read_sound(path, 16000)))[1]
    assert names(items) == [files[0], prefix + files[1], files[2]]


@pytest.mark.parametrize(
    ("width", "rate", "channels"), [(1, 8000, 1), (2, 44100, 2), (3, 48000, 1), (4, 16000, 2)]
)
def test_every_usual_wav_gives_the_same_sound(tmp_path, width, rate, channels):
    pytest.importorskip("scipy")
    whole = np.repeat(tone(rate), channels) * 2 ** (8 * width - 1) + 128 * (width == 1)
    with wave.open("a.wav", "wb") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        file.writeframes(whole.round().astype("<i4").view("u1").reshape(-1, 4)[:, :width].tobytes())
    sound = media.read_sound(tmp_path / "a.wav", 16000)
    np.testing.assert_allclose(sound[50:-50], tone(16000)[50:-50], atol=0.01)


def test_whisper_gets_its_features_and_its_start_prompt(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("attention_heads", "ffn_dim")}
    ids = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(
        d_model=8, encoder_layers=1, decoder_layers=1, max_source_positions=50, vocab_size=9, **sizes, **ids
    )
    transformers.WhisperForConditionalGeneration(config).save_pretrained("w")
    transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained("w")
    generation = {"lang_to_id": {"<|en|>": 2, "<|de|>": 3}, "task_to_id": {"translate": 4, "transcribe": 5}}
    generation |= {"no_timestamps_token_id": 6, "language": "german", **ids}
    (tmp_path / "w/generation_config.json").write_text(json.dumps(generation))
    soundfile.write("a.flac", tone(8000), 8000)
    for inputs in (None, "a.flac"):
        subject, (sample,) = read("hf:w", inputs)
        assert sample.kwargs["decoder_input_ids"].tolist() == [[1, 3, 5, 6]]
        assert subject.module(**sample.kwargs).logits.shape == (1, 4, 9)


def test_a_text_model_uses_its_tokenizer(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(**SMALL, vocab_size=9, max_position_embeddings=6)
    transformers.BertModel(config).save_pretrained("b")
    (tmp_path / "p.txt").write_text("a b\n" + "b " * 9)
    with pytest.raises(InputError, match="no vocabulary"):
        read("hf:b", "p.txt")
    (tmp_path / "b/vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb\n")
    subject, items = read("hf:b", "p.txt")
    assert [s.kwargs["input_ids"].tolist() for s in items] == [[[2, 5, 6, 3]], [[2, 6, 6, 6, 6, 3]]]
    assert list(items[0].kwargs) == ["input_ids", "attention_mask", "token_type_ids"]
    assert subject.notices == ["Texts were cut to 6 tokens, which is all that the model takes."]
    listed = models.from_objects("hf:b", ["b a"], Options())
    assert listed.samples[0].kwargs["input_ids"].tolist() == [[2, 6, 5, 3]]
    picture(tmp_path / "a.png")
    with pytest.raises(InputError, match="how an image becomes"):
        read("hf:b", "a.png")


def test_a_vision_model_uses_its_image_processor(tmp_path):
    transformers = pytest.importorskip("transformers")
    transformers.ViTModel(transformers.ViTConfig(**SMALL, image_size=16)).save_pretrained("v")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained("v")
    picture(tmp_path / "a.png", "P")
    pixels = read("hf:v", "a.png")[1][0].kwargs["pixel_values"]
    torch.testing.assert_close(pixels, torch.full((1, 3, 16, 16), -0.6))


@pytest.mark.parametrize(
    ("spec", "arg", "shape", "value"),
    [
        ("timm:test_resnet", {"pretrained": False, "in_chans": 1}, (1, 1, 160, 160), -0.6),
        ("torchvision:squeezenet1_1", {"weights": None}, (1, 3, 224, 224), (0.2 - 0.485) / 0.229),
    ],
)
def test_timm_and_torchvision_use_their_transforms(tmp_path, spec, arg, shape, value):
    pytest.importorskip(spec.partition(":")[0])
    picture(tmp_path / "a.png", "RGBA")
    subject, (sample,) = read(spec, "a.png", arg={**arg, "num_classes": 3})
    assert sample.args[0].shape == shape and sample.args[0][0, 0, 0, 0].item() == pytest.approx(value)
    assert subject.module(*sample.args).shape == (1, 3)

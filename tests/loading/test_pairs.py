"""Pairs of texts, as people save them, and a reranker's order on them."""

import json
import shutil

import onnx
import pytest
import scipy.stats
import torch
import transformers

from graphcheck import pipeline
from graphcheck.errors import InputError
from graphcheck.loading import models, pairs
from graphcheck.options import Options
from graphcheck.results import Gap

TWO = [("why is it wet", 'It rained, "all" day'), ("ferry", "It left at dawn")]
TABBED = "".join(f"{query}\t{passage}\n" for query, passage in TWO)
QUOTED = 'why is it wet,"It rained, ""all"" day"\nferry,It left at dawn\n'
RECORDS = [{"id": "q1", "Passage": passage, "query": query, "label": 1} for query, passage in TWO]

FILES = {
    "plain.tsv": TABBED.encode(),
    "header.TSV": f"\ufeffQuery\tPassage\n\n{TABBED}\t\n".replace("\n", "\r\n").encode(),
    "old-mac.tsv": TABBED.replace("\n", "\r").encode(),
    "excel.tsv": TABBED.encode("utf-16"),
    "pandas.tsv": b'\tquery\tdoc\n0\twhy is it wet\t"It rained, ""all"" day"\n1\tferry\tIt left at dawn\n',
    "marco.tsv": "".join(f"7\t{n}\t{q}\t{p}\n" for n, (q, p) in enumerate(TWO)).encode(),
    "plain.csv": QUOTED.encode(),
    "tabs.csv": TABBED.encode(),
    "sentences.csv": b"sentence1,sentence2,score\n" + QUOTED.replace("\n", ",0.5\n").encode(),
    "unknown-names.csv": b"left,right,score\n" + QUOTED.replace("\n", ",0.5\n").encode(),
    "european.csv": b'sep=;\ntext;query\n"It rained, ""all"" day";why is it wet\nIt left at dawn;ferry\n',
    "records.jsonl": "\n\n".join(map(json.dumps, RECORDS)).encode(),
    "lists.jsonl": "\n".join(map(json.dumps, TWO)).encode(),
    "whole.json": json.dumps(TWO, indent=2).encode(),
}


def entries(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    return list(pairs.listing(tmp_path / name).entries())


@pytest.mark.parametrize("name", FILES)
def test_each_way_to_save_two_pairs_gives_them(tmp_path, name):
    assert [item for _, item in entries(tmp_path, name, FILES[name])] == TWO


def test_a_stray_quote_between_tabs_swallows_no_line(tmp_path):
    found = entries(tmp_path, "p.tsv", b'a b\t"c d\ne f\tg h"\ni j\tk l\n')
    assert [item for _, item in found] == [("a b", '"c d'), ("e f", 'g h"'), ("i j", "k l")]


def test_a_query_with_several_passages_gives_a_pair_for_each(tmp_path):
    record = {"query": "q", "pos": ["a"], "neg": ["b", {"text": "c"}]}
    found = entries(tmp_path, "p.jsonl", json.dumps(record).encode())
    assert found == [("p.jsonl:1.1", ("q", "a")), ("p.jsonl:1.2", ("q", "b")), ("p.jsonl:1.3", ("q", "c"))]


def test_a_bad_row_is_a_gap_at_its_line(tmp_path):
    found = entries(tmp_path, "p.csv", b'query,doc\na b,"c\nd"\nalone\ne,f,g\ni,j\n')
    assert [each.what for each in found if isinstance(each, Gap)] == ["p.csv:4", "p.csv:5"]
    assert [found[0], found[-1]] == [("p.csv:2", ("a b", "c\nd")), ("p.csv:6", ("i", "j"))]


@pytest.mark.parametrize("name", ["p.csv", "p.jsonl"])
def test_a_table_in_cp1252_is_refused_as_a_whole(tmp_path, name):
    with pytest.raises(InputError, match=f"{name} is not UTF-8.*cp1252"):
        entries(tmp_path, name, '["a b","c d"]\n["café","e f"]\n'.encode("cp1252"))


def test_a_label_is_no_second_text(tmp_path):
    found = entries(tmp_path, "p.csv", b"text,label\nso good,positive\nso bad,negative\n")
    assert [item for _, item in found] == ["so good", "so bad"]


def test_preprocess_still_gets_the_path_of_a_table_of_numbers(tmp_path):
    (tmp_path / "series.csv").write_text("time,value\n1,2\n3,4\n")
    given = models.Hooks(preprocess=lambda path: torch.full([1], float(len(path.read_text()))))
    subject = models.from_objects(torch.nn.ReLU(), None, Options(inputs=tmp_path / "series.csv"), given)
    assert subject.samples[0].args[0].item() == 19


WORDS = ["the", "ferry", "left", "at", "dawn", "it", "rained", "all", "day"]
PAIRS = [
    (query, " ".join(WORDS[start:])) for start in range(6) for query in ("the ferry", "it rained", "day")
]
PORTS = ["input_ids", "attention_mask", "token_type_ids"]


class Scores(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.bert, self.classifier = model.bert, model.classifier

    def forward(self, *tensors):
        return self.classifier(self.bert(**dict(zip(PORTS, tensors, strict=True))).pooler_output)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    """A folder with the model, its export, one with another classifier, and the truth of `rank` for that."""
    folder = tmp_path_factory.mktemp("reranker")
    torch.manual_seed(0)
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(vocabulary)})
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=14, num_labels=1, initializer_range=0.4, **sizes)
    model = transformers.BertForSequenceClassification(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "pairs.tsv").write_text("".join(f"{query}\t{passage}\n" for query, passage in PAIRS))
    (folder / "onnx").mkdir()

    batch = tokenizer(*map(list, zip(*PAIRS, strict=True)), padding=True, return_tensors="pt")
    tensors, scores = tuple(batch[port] for port in PORTS), []
    axes = {port: {0: "batch", 1: "length"} for port in PORTS}
    for name in ("model.onnx", "other.onnx"):
        how = {"input_names": PORTS, "output_names": ["logits"], "dynamic_axes": axes}
        torch.onnx.export(Scores(model).eval(), tensors, folder / "onnx" / name, dynamo=False, **how)
        scores.append(model(**batch).logits.detach().flatten())
        model.classifier.weight.data += 0.3 * torch.randn(1, 16)
    by_query = [scipy.stats.spearmanr(scores[0][start::3], scores[1][start::3])[0] for start in range(3)]
    return folder, sum(by_query) / 3


@pytest.mark.parametrize("form", ["hf", "onnx", "python"])
def test_rank_of_a_reranker_is_scipys_within_each_query(workers, reranker, form):
    folder, truth = reranker
    model, given, file = f"hf:{folder}", None, folder / "pairs.tsv"
    if form == "onnx":
        model = folder / "onnx/model.onnx"
    elif form == "python":
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        given, file = PAIRS, None
    options = Options(inputs=file, onnx=folder / "onnx/other.onnx", metric=["rank>=0.999"], probe=False)
    subject = models.from_objects(model, given, options)
    (metric,) = pipeline.compare(subject, options, workers=workers, depth="layers").metrics
    assert truth < 0.999
    assert (metric.value, metric.rows, metric.passed) == (pytest.approx(truth), 3, False)


def test_one_pair_has_no_order(check, reranker):
    folder, _ = reranker
    with pytest.raises(InputError, match=r"(?s)rank has nothing to measure.*snr"):
        check(f"hf:{folder}", PAIRS[0], folder / "onnx/model.onnx", metric=["rank"], probe=False)


def test_a_text_file_with_tabs_gives_a_reranker_pairs(reranker, tmp_path):
    folder, _ = reranker
    file = shutil.copy(folder / "pairs.tsv", tmp_path / "pairs.txt")
    (sample,) = models.load(f"hf:{folder}", Options(inputs=file)).samples
    assert (sample.query, sample.kwargs["token_type_ids"].max()) == ("the ferry", 1)


def test_an_onnx_model_without_a_tokenizer_says_where_to_put_one(reranker, save):
    folder, _ = reranker
    alone = save(onnx.load(folder / "onnx/model.onnx"))
    with pytest.raises(InputError, match="No tokenizer lies beside"):
        models.load(str(alone), Options(inputs=folder / "pairs.tsv"))

"""An encoder gives the embeddings that its own library gives, or is refused. The models are tiny and random."""

import io
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from helpers import run_experiment
from stopwell import Model, StopwellError
from stopwell.core.files import read_arrays, write_arrays
from stopwell.features.encoders.embeddings import Embeddings
from stopwell.features.encoders.settings import ENCODERS_DIRECTORY, Encoder
from stopwell.features.factory import copy_encoders

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("encoders")]

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b", "c", "d", "query"]
TEXTS = ["a b c d", "d A", "c c b a d b b", "b"]
DIRECTORY = Path("raw/encoder")


@pytest.fixture(autouse=True)
def isolated_state(study_directory):
    Embeddings._shared.clear()
    torch.manual_seed(0)


def embed_cells(cells, version=2, **settings):
    """Embed `cells` with only those of the encoder's files that a model holds."""
    encoder = Encoder(name=str(DIRECTORY), **settings)
    copy_encoders([encoder], Path("model"))
    return Embeddings(encoder, Path("model", ENCODERS_DIRECTORY, encoder.files_key), version)(cells)


def assert_same_direction(actual, expected, min_cosine=0.99999):
    cosines = torch.cosine_similarity(torch.as_tensor(actual), torch.as_tensor(expected))
    assert cosines.min() > min_cosine


def save_text_transformer(directory, model=None):
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", None, [("[CLS]", 2), ("[SEP]", 3)])
    special_tokens = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special_tokens).save_pretrained(directory)
    config = transformers.BertConfig(vocab_size=len(VOCABULARY), initializer_range=0.5, **SIZES)
    model = model or transformers.BertModel(config)
    model.save_pretrained(directory)
    return model.eval()


def save_sentence_model(pooling=None, dense=False, transformer=None, **settings):
    save_text_transformer("base")
    steps = [modules.Transformer("base", **transformer or {}), modules.Pooling(16, **pooling or {})]
    if dense:
        steps += [modules.Dense(16, 8), modules.Normalize()]
    SentenceTransformer(modules=steps, device="cpu", **settings).save(str(DIRECTORY), create_model_card=False)


def edit_json(name, **changes):
    file = DIRECTORY / name
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


PROMPT = {"prompts": {"query": "query "}, "default_prompt_name": "query"}
SENTENCE_SETTINGS = {
    **{mode: {"pooling": {"pooling_mode": mode}} for mode in modules.Pooling.POOLING_MODES},
    "two poolings": {"pooling": {"pooling_mode": ("cls", "max")}},
    "dense": {"dense": True},
    "truncated": {"truncate_dim": 6},
    "prompt": PROMPT,
    "unpooled prompt": PROMPT | {"pooling": {"include_prompt": False}},
    "lower case": {"transformer": {"do_lower_case": True}},
}


@pytest.mark.parametrize("name", SENTENCE_SETTINGS)
def test_text_embeddings_equal_those_of_sentence_transformers(name):
    save_sentence_model(**SENTENCE_SETTINGS[name])
    assert_same_direction(embed_cells(TEXTS), SentenceTransformer(str(DIRECTORY), device="cpu").encode(TEXTS))


def test_each_window_has_the_prompt_and_the_library_length():
    save_sentence_model(transformer={"max_seq_length": 7}, **PROMPT)
    halves = ["a b c d", "d d b a"]
    expected = SentenceTransformer(str(DIRECTORY), device="cpu").encode(halves).mean(axis=0, keepdims=True)
    assert_same_direction(embed_cells([" ".join(halves)]), expected)


def test_encoder_without_its_decoder_loads():
    config = transformers.T5Config(vocab_size=9, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    model = save_text_transformer(DIRECTORY, transformers.T5EncoderModel(config))
    assert_same_direction(embed_cells(["b"]), model(torch.tensor([[2, 5, 3]])).last_hidden_state.mean(dim=1))


def test_tokenizer_written_in_python_works():
    model = transformers.EsmModel(transformers.EsmConfig(vocab_size=7, pad_token_id=1, mask_token_id=6, **SIZES)).eval()
    model.save_pretrained(DIRECTORY)
    (DIRECTORY / "vocab.txt").write_text("<cls>\n<pad>\n<eos>\n<unk>\nK\nM\n<mask>")
    tokenizer = transformers.EsmTokenizer(str(DIRECTORY / "vocab.txt"))
    tokenizer.save_pretrained(DIRECTORY)
    assert_same_direction(embed_cells(["MKK"]), model(**tokenizer("MKK", return_tensors="pt"))[0].mean(dim=1))


def drop_weight():
    arrays, _ = read_arrays(DIRECTORY / "model.safetensors")
    del arrays["encoder.layer.0.output.dense.weight"]
    write_arrays(DIRECTORY / "model.safetensors", arrays)


def name_custom_module():
    file = DIRECTORY / "modules.json"
    first, second, *_ = json.loads(file.read_text())
    file.write_text(json.dumps([first, second | {"type": "remote.Pooling"}]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (drop_weight, "lacks weights"),
        (name_custom_module, "custom code, which is never run"),
        (
            lambda: (DIRECTORY / "2_Dense/model.safetensors").rename(DIRECTORY / "2_Dense/pytorch_model.bin"),
            "has no 2_Dense/model.safetensors",
        ),
        (
            lambda: edit_json("sentence_bert_config.json", processing_kwargs={"text": {"add_special_tokens": False}}),
            "does not reproduce",
        ),
    ],
)
def test_sentence_model_that_is_not_reproduced_is_refused(change, message):
    save_sentence_model(dense=True)
    change()
    with pytest.raises(StopwellError, match=message):
        Embeddings(Encoder(name=str(DIRECTORY)), DIRECTORY)(TEXTS)


def make_images():
    """Return smooth images of several shapes, and their PNG files."""
    random = np.random.default_rng(0)
    images = [
        Image.fromarray(random.integers(256, size=(4, 4, 3), dtype=np.uint8)).resize(size, Image.Resampling.BICUBIC)
        for size in ((96, 64), (64, 80), (64, 80))
    ]
    files = [io.BytesIO() for _ in images]
    for image, file in zip(images, files, strict=True):
        image.save(file, "PNG")
    return images, [file.getvalue() for file in files]


def save_timm_model(architecture, data_config, **arguments):
    model = timm.create_model(architecture, num_classes=3, **arguments)
    model.pretrained_cfg |= {"input_size": (3, 32, 32), "crop_pct": 1.0} | data_config
    timm.models._hub.save_for_hf(model, DIRECTORY, model_args=arguments, safe_serialization=True)


@pytest.mark.parametrize(
    ("architecture", "data_config", "arguments"),
    [
        ("test_resnet", {}, {"act_layer": "tanh"}),
        ("test_vit", {}, {"img_size": 32, "global_pool": "max", "fc_norm": False}),
        ("test_resnet", {"crop_mode": "squash", "crop_pct": 0.5}, {}),
        ("test_resnet", {"crop_mode": "border"}, {}),
        ("test_resnet", {"input_size": (3, 32, 64)}, {}),
        ("test_resnet", {"mean": [0.5], "std": [0.2]}, {"in_chans": 1}),
    ],
)
def test_image_embeddings_equal_those_of_timm(architecture, data_config, arguments):
    save_timm_model(architecture, data_config, **arguments)
    model = timm.create_model(f"local-dir:{DIRECTORY}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images, files = make_images()
    mode = "L" if arguments.get("in_chans") == 1 else "RGB"
    assert_same_direction(
        embed_cells(files), model(torch.stack([transform(image.convert(mode)) for image in images])), 0.999
    )


def test_clip_embeddings_equal_its_image_features():
    vision = SIZES | {"image_size": 32, "patch_size": 8}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=SIZES | {"vocab_size": 9}, vision_config=vision))
    save_text_transformer(DIRECTORY, model)
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 40}, crop_size=32)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(DIRECTORY)
    transformers.CLIPProcessor(processor, tokenizer).save_pretrained(DIRECTORY)
    images, files = make_images()
    expected = model.get_image_features(**processor(images, return_tensors="pt")).pooler_output
    assert_same_direction(embed_cells(files), expected)

    inputs = processor(images, size={"shortest_edge": 60}, crop_size=48, return_tensors="pt")
    expected = model.get_image_features(**inputs, interpolate_pos_encoding=True).pooler_output
    assert_same_direction(embed_cells(files, size=48), expected)


def test_masked_autoencoder_sees_every_patch():
    config = transformers.ViTMAEConfig(image_size=32, patch_size=8, initializer_range=0.5, **SIZES)
    transformers.ViTMAEModel(config).save_pretrained(DIRECTORY)
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, do_normalize=False)
    processor.save_pretrained(DIRECTORY)
    model = transformers.ViTMAEModel.from_pretrained(DIRECTORY, mask_ratio=0.0)
    images, files = make_images()
    assert_same_direction(embed_cells(files), model(**processor(images, return_tensors="pt")).last_hidden_state[:, 0])


def test_timm_model_of_version_1_keeps_ignoring_model_args():
    save_timm_model("test_resnet", {}, act_layer="tanh")
    files = make_images()[1]
    stored = embed_cells(files, version=1)
    edit_json("config.json", model_args={})
    assert np.array_equal(stored, embed_cells(files))


def embed_with_stored_model(texts):
    _, projection = Model("models/e").features.preprocessor.projections[0]
    return projection.embeddings(texts)


def test_stored_model_keeps_its_embedding_version():
    save_sentence_model(pooling={"pooling_mode": "max"})
    Path("raw/t.csv").write_text("text,label\n" + "a b a c,x\nd d c b,y\na a b,x\nc d d,y\n" * 20)
    run_experiment(
        "datasets: {d: {train: raw/t.csv, target: label, types: {text: text}}}",
        f"model: pretrained, encoder: {DIRECTORY}",
    )
    current = embed_with_stored_model(["b"])
    assert_same_direction(current, SentenceTransformer(str(DIRECTORY), device="cpu").encode(["b"]))

    file = Path("models/e/features.safetensors")
    arrays, details = read_arrays(file, latest=99)
    del details["embedding_version"]
    write_arrays(file, arrays, **details)
    mean_state = transformers.AutoModel.from_pretrained(DIRECTORY)(torch.tensor([[2, 5, 3]]))[0].mean(dim=1)
    assert_same_direction(embed_with_stored_model(["b"]), mean_state)


def overwrite_vectors(file):
    with closing(sqlite3.connect(file)) as connection, connection:
        connection.execute("UPDATE cells SET numbers = zeroblob(length(numbers))")


@pytest.mark.parametrize(
    "corrupt_file",
    [
        lambda file: file.write_bytes(file.read_bytes()[:5000]),
        lambda file: file.write_bytes(b""),
        lambda file: file.write_bytes(b"not a database" * 999),
        overwrite_vectors,
    ],
)
def test_corrupt_cache_is_recomputed_and_repaired(corrupt_file, monkeypatch):
    save_text_transformer(DIRECTORY)
    encoder = Encoder(name=str(DIRECTORY))
    expected = Embeddings(encoder, DIRECTORY)(TEXTS)
    Embeddings(encoder, DIRECTORY).precompute(TEXTS)
    corrupt_file(*Path(".stopwell/embeddings").iterdir())
    assert np.array_equal(Embeddings(encoder, DIRECTORY)(TEXTS), expected)

    Embeddings(encoder, DIRECTORY).precompute(TEXTS)
    monkeypatch.delattr(Embeddings, "_compute_chunks")
    assert np.array_equal(Embeddings(encoder, DIRECTORY)(TEXTS), expected)

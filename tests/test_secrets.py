"""Credentials stay out of results and messages, and ordinary settings stay in. Every credential here is made up."""

import json
import logging
import os
import random
import string
import sys
from argparse import Namespace
from collections import namedtuple
from dataclasses import dataclass
from datetime import date
from enum import Enum
from pathlib import Path
from types import SimpleNamespace

import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from pydantic import BaseModel, SecretStr

from helpers import PATHS
from stopwell import StopwellError, track
from stopwell.core.secrets import redact_params, redact_text
from stopwell.stages import check
from stopwell.study.secrets import check_no_secrets
from stopwell.tracking.params import convert_params

SECRET = "dummy-value-1"
SECRET_NAMES = """
secret_key wandb_key HUGGINGFACE_TOKEN api-key accessToken private_key db_password APIKey apikey token hf_token
AWS_SECRET_ACCESS_KEY aws_access_key_id client_secret passphrase db_pass db.pwd credentials Authorization api_keys
OPENAI_API_KEY_2 api_key_prod acme_key acme_token github_pat slack_webhook_url x-auth-token basic_auth key
"""
PUBLIC_PARAMS = {
    "max_tokens": 512,
    "max_new_tokens": 2_000_000,
    "key_dim": 64,
    "num_key_value_heads": 8,
    "token_dropout": 0.1,
    "tokenizer": "google/bert_uncased_L-2_H-128_A-2",
    "eos_token": "</s>",
    "pad_token": "[PAD]",
    "pad_token_id": 0,
    "special_tokens": ["<a>", "<b>"],
    "use_auth_token": True,
    "hub_token": None,
    "sort_key": "length",
    "loss_key": "val/loss",
    "key": "id",
    "layer_key": "layer4",
    "s3_key": "data/2024-01/train-0.csv",
    "two_pass": 2,
    "password_file": "~/.netrc",
    "secretary": "yes",
    "keyword": "urgent",
    "author": "Ada",
    "monkey": "patch",
    "revision": "e86209e4c1f0a7b39d52c6e8f1a04b7d93c5e2f6",
    "checksum": "8F1B2514CA22A5ADE8FBB9CFA5727DF95FA587F4C87B786E15C759FA66D95610",
    "run_id": "123e4567-e89b-12d3-a456-426614174000",
    "model": "meta-llama/Meta-Llama-3.1-70B-Instruct-AWQ-INT4",
    "backbone": "timm/vit_so400m_patch14_siglip_384.v2_webli",
    "architecture": "XLMRobertaXLForSequenceClassification",
    "checkpoint": "runs/ResNet50V2/ImageNet1K/EfficientNetV2B0/Fold3/best.pt",
    "remote": "ssh://git@example.com/team/project.git",
    "data": "https://example.com/train.csv?version=3&split=train",
    "command": "train.py --max-tokens 512 --key-dim=64 --epochs 3",
    "prompt": "Question: what is the capital? Answer:",
}


def make_random_text(length, alphabet=string.ascii_letters + string.digits, seed=0):
    return "".join(random.Random(seed).choices(alphabet, k=length))


def read_all_files(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file()).decode(errors="replace")


@pytest.mark.parametrize("name", SECRET_NAMES.split())
def test_value_is_redacted_by_name(name):
    assert redact_params({name: SECRET, "nested": [{name: 88776655}]}) == {name: "***", "nested": [{name: "***"}]}


def test_ordinary_params_are_unchanged():
    assert redact_params(PUBLIC_PARAMS) == PUBLIC_PARAMS


@pytest.mark.parametrize(
    "secret",
    [
        "hf_" + make_random_text(34, string.ascii_lowercase),
        "ghp_" + "a" * 36,
        "sk-proj-" + "a1" * 20,
        "AKIA" + "A" * 16,
        "xoxb-" + "1234-" * 3 + "abcd",
        "eyJ" + ".".join(["abcdefghij"] * 3),
        "-----BEGIN " + "RSA PRIVATE KEY-----\nabcd",
    ],
)
def test_known_token_format_is_redacted_under_any_name(secret):
    assert redact_params({"note": f"use {secret}", secret: None}) == {"note": "use ***", "***": None}


def test_most_random_tokens_of_unknown_format_are_redacted():
    tokens = [make_random_text(40, seed=seed) for seed in range(500)]
    assert np.mean([redact_text(token, ()) == "***" for token in tokens]) > 0.9


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://me:{}@db/mlflow",
        "https://{}@example.com/team/project.git",
        "https://example.com/x?a=1&X-Amz-Signature={}&b=2",
        "https://example.com/x?api_key={}",
        "train.py --epochs 3 --wandb-key {} --fast",
        "train.py --password='{} and more'",
        "Command '['upload', '--token', '{}']' returned non-zero exit status 1.",
        "Client(api_key='{}', retries=2)",
        '{{"accessToken": "{}"}}',
        "Authorization: Bearer {}",
        "Server=db;Pwd={};Database=x",
        "note=password={}",
    ],
)
def test_secret_is_redacted_from_text(template):
    redacted = redact_text(template.format(SECRET), ())
    assert SECRET not in redacted
    assert redact_text(redacted, ()) == redacted


def test_secrets_of_the_environment_and_command_line_are_redacted_anywhere(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0123456789abcdef")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "disabled")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "postgresql://me:p%40ssword@db/mlflow")
    monkeypatch.setattr(sys, "argv", ["train.py", "--token", "first-1", "db.password=second-2", "--name", "third-3"])
    text = "0123456789abcdef, p@ssword, first-1, second-2, third-3, disabled"
    assert redact_text(text) == "***, ***, ***, ***, third-3, disabled"


def test_named_secret_is_redacted_where_it_recurs():
    params = {"wandb": {"key": "abcdef"}, "url": "https://example.com/abcdef", "argv": ["--api-key", "x", "--n", "1"]}
    expected = {"wandb": {"key": "***"}, "url": "https://example.com/***", "argv": ["--api-key", "***", "--n", "1"]}
    assert redact_params(params) == expected


@dataclass
class DataclassConfig:
    inner: object


@attrs.define
class SlotsConfig:
    inner: object


class PydanticConfig(BaseModel):
    inner: object


class PlainConfig:
    def __init__(self, inner):
        self.inner = inner


CONTAINERS = [
    DataclassConfig,
    SlotsConfig,
    PydanticConfig,
    PlainConfig,
    Namespace,
    SimpleNamespace,
    dict,
    namedtuple("TupleConfig", "inner"),
    lambda inner: type("ClassConfig", (), {"inner": inner}),
    lambda inner: {"inner": [inner]},
]


@given(st.lists(st.sampled_from(CONTAINERS), min_size=1, max_size=4), st.sampled_from(SECRET_NAMES.split()))
def test_nested_containers_of_any_type_are_expanded_and_redacted(containers, name):
    params = OmegaConf.create({name: SECRET, "widths": [3, 4]})
    for container in containers:
        params = container(inner=params)
    assert json.dumps({name: "***", "widths": [3, 4]}) in json.dumps(redact_params(convert_params(params)))


def test_values_that_are_not_configuration_are_stored_as_stable_text():
    cycle = Namespace()
    cycle.parent = cycle
    params = {
        "path": Path("a/b"),
        "day": date(2027, 1, 2),
        "mode": Enum("Mode", "FAST").FAST,
        "dtype": np.float32,
        "function": max,
        "masked": SecretStr(SECRET),
        "logger": logging.getLogger("example"),
        "dataset": PlainConfig(list(range(1000))),
        "cycle": cycle,
    }
    assert convert_params(params) == {
        "path": "a/b",
        "day": "2027-01-02",
        "mode": "Mode.FAST",
        "dtype": "float32",
        "function": "max",
        "masked": "**********",
        "logger": "Logger",
        "dataset": "PlainConfig",
        "cycle": {"parent": "Namespace"},
    }


def test_track_writes_no_secret_from_params_or_exceptions(repository):
    params = Namespace(logger=Namespace(api_key=SECRET), rate=0.1)
    with track("net", params) as run:
        run.score("valid", losses=[1.0, 2.0])
    with pytest.raises(RuntimeError), track("net", params):
        raise RuntimeError(f"{SECRET} was rejected")
    written = read_all_files(repository.path)
    assert "*** was rejected" in written
    assert SECRET not in written
    assert repository.read_json("results/net/script.json")["params"] == {"logger": {"api_key": "***"}, "rate": 0.1}


def test_track_never_changes_the_working_directory(repository, monkeypatch):
    (repository.path / "notebooks").mkdir()
    monkeypatch.chdir("notebooks")
    with monkeypatch.context() as patch:
        patch.setattr(os, "chdir", lambda path: pytest.fail(f"chdir({path})"))
        with track("net") as run:
            run.score("valid", losses=[1.0, 2.0])
    assert (repository.path / "results/net/metrics.json").exists()
    assert len(list(repository.path.glob(".stopwell/runs/net/*"))) == 1


@pytest.mark.parametrize(
    "section",
    [
        f"experiments:\n  e: {{callbacks: [{{use: 'a:B', args: {{api_key: {SECRET}}}}}]}}",
        f"experiments:\n  e: {{network: {{args: {{source: {{url: 'https://me:{SECRET}@example.com'}}}}}}}}",
        f"sweeps:\n  e: {{space: {{network.args.password: [{SECRET}]}}}}",
    ],
)
def test_check_stage_refuses_a_secret_in_params_without_printing_it(study_directory, section):
    Path("params.yaml").write_text(section)
    with pytest.raises(StopwellError, match=r"params.yaml:2: .*looks like a credential") as raised:
        check.run(PATHS)
    assert SECRET not in str(raised.value)
    assert not Path("plans").exists()


def test_check_accepts_columns_and_arguments_that_are_named_like_secrets(study_directory):
    params = {
        "datasets": {"secret": {"key": "Ticket-1", "types": {"password": "text"}, "label_map": {"secret": "yes"}}},
        "experiments": {"args": {"dataset": "secret", "network": {"args": PUBLIC_PARAMS}}},
    }
    Path("params.yaml").write_text(json.dumps(params))
    assert check_no_secrets(Path("params.yaml")) is None

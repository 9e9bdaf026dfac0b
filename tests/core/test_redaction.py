import pytest

from pipeline.core import redaction
from pipeline.core.errors import describe
from pipeline.core.redaction import masked_overrides, masked_settings, redact, redacted


@pytest.mark.parametrize(
    ("settings", "stored"),
    [
        ({"api_key": "abc"}, {"api_key": "***"}),
        ({"hfToken": "a", "PGPASSWORD": 4711}, {"hfToken": "***", "PGPASSWORD": "***"}),
        ({"openai_key": "sk-abc", "sort_key": "age"}, {"openai_key": "***", "sort_key": "age"}),
        ({"key": "0123456789abcdef0123"}, {"key": "***"}),
        ({"key": "layer1.0.conv1.weight"}, {"key": "layer1.0.conv1.weight"}),
        ({"api_keys": ["a"], "api_key_2": "b"}, {"api_keys": ["***"], "api_key_2": "***"}),
        ({"auth_header": "a", "token_value": "b"}, {"auth_header": "***", "token_value": "***"}),
        ({"aws_secret_access_key": "a/b"}, {"aws_secret_access_key": "***"}),
        (
            {"Authorization": "Bearer a", "X-Api-Key": "b"},
            {"Authorization": "***", "X-Api-Key": "***"},
        ),
        ({"auth": ["me", "pw"]}, {"auth": ["***", "***"]}),
        (
            {"auth": {"_target_": "my.Login", "as": "me"}},
            {"auth": {"_target_": "my.Login", "as": "***"}},
        ),
        (
            ["Authorization: Bearer abc", "export HF_TOKEN=abc"],
            ["Authorization: ***", "export HF_TOKEN=***"],
        ),
        ("https://me:p@ss@store.test:8080/a", "https://me:***@store.test:8080/a"),
        ("s3://id:a/b@bucket/x", "s3://id:***@bucket/x"),
        ("git+https://abc@store.test/a", "git+https://***@store.test/a"),
        (
            "https://store.test/a?v=2&token=abc&sig=d#e",
            "https://store.test/a?v=2&token=***&sig=***#e",
        ),
    ],
)
def test_a_secret_is_masked_in_its_place(settings, stored):
    assert masked_settings(settings) == stored


@pytest.mark.parametrize(
    "settings",
    [
        {"max_new_tokens": 20, "pad_token": "PAD", "tokenizer": "bert", "eos_token_id": 50256},
        {
            "token": True,
            "password": None,
            "stop_token": "end",
            "my_token": "<img>",
            "a_token": 128000,
        },
        {"key": "state_dict", "label_key": "y", "token_file": "t.txt", "low_pass": "butter"},
        {"credentials": __file__, "author": "me", "match": "token:mul"},
        {"stages": {"auth": {"kind": "load_model", "names": {"token": "embed.token"}}}},
        {"token": "${oc.env:T}", "url": "https://${oc.env:U}:${oc.env:P}@store.test"},
        ["http://store.test:8080/a@b", "ssh://git@store.test/a", "https://store.test/?tokens=3"],
    ],
)
def test_what_is_no_secret_stays(settings):
    assert masked_settings(settings) == settings


@pytest.mark.parametrize(
    ("typed", "stored"),
    [
        ("++model.factory.token=abc,def", "++model.factory.token=***"),
        (
            "model.factory={_target_:a.b,api_key:abc,n:2}",
            "model.factory={_target_:a.b,api_key:***,n:2}",
        ),
        ("+a.headers={Authorization: 'Bearer a, b'}", "+a.headers={Authorization: ***}"),
        ("models=[a.onnx,{factory:{auth:[me,pw]}}]", "models=[a.onnx,{factory:{auth:***}}]"),
        ("+a.url='ftp://me:pw@store.test'", "+a.url='ftp://me:***@store.test'"),
        ("+a.token=${oc.env:T}", None),
        ("+a.token=true", None),
        ("~a.token", None),
        ("data.label=token", None),
        ("data.dtype={token:int64}", None),
    ],
)
def test_overrides(typed, stored):
    assert masked_overrides([typed]) == [stored or typed]


def test_a_secret_is_found_however_a_message_spells_or_cuts_it():
    redaction.remember_settings({"password": "pä ss/w\\rd!", "token": "Bearer 0123456789abcdef"})

    assert redact("'pä ss/w\\\\rd!' p%C3%A4%20ss%2Fw%5Crd%21") == "'***' ***"
    assert describe(ValueError("x" * 390 + "0123456789abcdef")).endswith("x***")


def test_a_short_secret_leaves_messages_and_spoils_no_result():
    redaction.remember_settings({"password": "conv"})
    result = {"layer": "conv", "token": "the"}

    assert redact("wrong password 'conv' for conv1") == "wrong password '***' for conv1"
    assert redacted(result) == result


def test_a_log_is_scrubbed_in_place(tmp_path):
    redaction.remember("0123456789")
    log = tmp_path / "run.log"
    log.write_bytes("é 0123456789 ".encode() + b"\xff ftp://me:pw@store.test 0123456789\n")

    redaction.scrub(log)

    assert (
        log.read_bytes() == "é ********** ".encode() + b"\xff ftp://me:**@store.test **********\n"
    )

"""The rule that finds secrets, and the places that apply it without a running job."""

import json
import shlex
import string
import time
import traceback
from pathlib import Path
from urllib.parse import quote

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given
from hypothesis import strategies as st
from support.launching import until
from support.logs import Story
from support.small_job import Script

import reknit
from reknit import cli
from reknit.core.events import Kind, Outcome
from reknit.masking import MASK, Masker, mask, mask_arguments, mask_url
from reknit.supervisor.notices import Notices

SECRET = "Zq7Xw9Kv"
NAMES = st.sampled_from(
    shlex.split(
        "token hub_token hub-token HF_TOKEN hftoken use_auth_token api_key apiKey APIKey apikey api_keys api_key_2 "
        "wandb.api-key unheard_of_key password a.b.password PGPASSWORD db_pass db_pwd pwd secret aws_secret_access_key"
    )
)
PLAIN = st.text(string.ascii_letters + string.digits + "_-+/", max_size=20).map(lambda rest: f"Zq7{rest}Xw9Kv")
ODD = st.text(string.ascii_letters + string.punctuation + " é", max_size=8).map(lambda odd: f"Zq7{odd}Xw9Kv")
FORMS = [
    "--{name} {value}",
    "--{name}={value}",
    "-{name} {value}",
    "{name}={value}",
    "+{name}={value}",
    "env {name}={value} python",
    "bash -c 'python train.py --{name} {value} --lr 3'",
    "bash -lc '{name}={value} python train.py'",
    "bash -c 'export {name}=\"{value}\"; python train.py'",
    """--config '{{"lr": 3, "hub": {{"{name}": "{value}"}}}}'""",
    """bash -c 'train --config "{{\\"{name}\\": \\"{value}\\"}}"'""",
    "'hub={{{name}:{value},lr:3}}'",
    "--options lr=3,{name}={value},steps=4",
    "--options={name}={value},steps=4",
    "--data sftp://me:{value}@host/a",
    "--data=simplecache::zip://a.txt::ftp://me:{value}@host:21/a.zip",
    "--data 'https://host/a?x={value}&y={value}'",
    "--api_keys {value} {value}",
    "--proxy me:{value}@host:3128",
    "sh -c 'curl -u me:{value} -H \"Authorization: Bearer {value}\" host'",
]


@pytest.mark.parametrize("form", FORMS)
@given(name=NAMES, value=PLAIN)
def test_a_secret_is_hidden_and_nothing_else_changes(form, name, value):
    arguments, expected = (shlex.split(f"a.py {form.format(name=name, value=each)} --lr 3") for each in (value, MASK))
    assert mask_arguments(arguments) == mask_arguments(expected) == expected
    assert Masker(arguments)(f"ValueError: {value!r} was refused") == "ValueError: '***' was refused"


@given(NAMES, ODD)
def test_a_secret_may_have_any_characters(name, value):
    assert mask_arguments([f"--{name}", value, f"--{name}={value}"]) == [f"--{name}", MASK, f"--{name}={MASK}"]
    assert mask_arguments([json.dumps({name: value})]) == [json.dumps({name: MASK})]
    assert mask_url(f"sftp://me:{value}@host/runs/a") == "sftp://me:***@host/runs/a"
    assert Masker([f"--{name}", value])(f"{value} or {quote(value, safe='')}") == "*** or ***"


@pytest.mark.parametrize("inner", [{"any": SECRET}, {"password": f"a {SECRET}", "retry": {"times": 3}}])
def test_a_secret_inside_a_secret_setting_is_hidden(inner):
    assert SECRET not in mask_arguments([json.dumps({"auth": inner})])[0]


@given(st.lists(st.text(st.characters() | st.sampled_from("-=:/@?&,'\" \udcff")) | NAMES.map("--{}".format)))
def test_any_command_keeps_its_length(arguments):
    assert len(mask_arguments(arguments)) == len(arguments)
    assert Masker(arguments)("") == ""


@pytest.mark.parametrize(
    "command",
    [
        "--tokenizer_name gpt2 --max_tokens 512 --max_new_tokens=9 --token_budget 5 --num_key_value_heads 8",
        "--pad_token <pad> --eos_token </s> --eos_token_id 2 tokenizer.mask_token=[MASK] --decoder_start_token x",
        "--text_key text --keep_key id --key_dim 64 --monkey see --forward_pass fused --author me",
        "--train_key train/images --prng_key 42 --d_key 64 --trigger_token sks --out hf_Llama3Instruct8BQuantized",
        "--use_auth_token --lr 3 --use_auth_token -v --use_auth_token True --hub_token",
        "bash -c 'train --use_auth_token --lr 3'",
        "--password_file /run/db --api_key_env MY_KEY --ssl_key certs/client.pem",
        "abfs://container@account.dfs.core.windows.net/a sftp://me@host/a hf://datasets/me/data@main/a",
        "http://host:8080/a@b http://[::1]:80/a@b s3://bucket/shard-??.tar zip://a::s3://bucket/a@b",
        "--run hf_llama_finetune_with_long_context --name sk-learn-baseline-experiment-2 --out runs/key=3",
    ],
)
def test_what_only_looks_alike_stays(command):
    assert mask_arguments(shlex.split(command)) == shlex.split(command)


@pytest.mark.parametrize("token", ["hf_" + "aB3" * 11, "ghp_" + "aB3" * 12, "sk-proj-" + "aB3_" * 9, "AKIA" + "A7" * 8])
def test_a_well_known_token_is_hidden_under_any_name(token):
    assert mask_arguments(["--login", token, f"note=use {token}."]) == ["--login", MASK, "note=use ***."]
    assert mask(f"401 for {token}") == "401 for ***"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://abc123@host/a", "https://***@host/a"),
        ("s3://id:a/b+c@bucket/run", "s3://***:***@bucket/run"),
        ("ftp://me@example.com:pw@host/a", "ftp://me@example.com:***@host/a"),
        ("sftp://me:pw@host.example/runs/a@2", "sftp://me:***@host.example/runs/a@2"),
        ("abfs://box@account/a?sv=1&sig=a/b%3D", "abfs://box@account/a?sv=***&sig=***"),
        ("zip://a::https://host/a.zip?abc123", "zip://a::https://host/a.zip?***"),
    ],
)
def test_a_url_still_names_its_folder(url, shown):
    assert mask_url(url) == shown
    assert mask(f"cannot list {url}: it is down") == f"cannot list {shown}: it is down"
    assert mask(f"saved to {shown}/step-1.pt") == f"saved to {shown}/step-1.pt"


@pytest.mark.parametrize(
    "message",
    [
        "Command '['login', '--token', '{}']' returned 1",
        "Error executing job with overrides: ['hub.token={}', 'lr=3']",
        "Namespace(hub_token='{}', lr=3)",
        '    login(token="{}")',
        "unrecognized arguments: --api-key {} --lr 3",
    ],
)
def test_a_message_is_masked_without_the_command(message):
    assert mask(message.format(SECRET)) == message.format(MASK)


def test_code_prose_and_folders_stay_readable():
    text = (
        "    login(token=args.hub_token)\nKeyError: 'weight'\nUnexpected key: bias, bad token: expected a name\n"
        "saved step 5 to /data/postgres/lr=3,hash_key=2/checkpoints after validation"
    )
    assert Masker(["--password", "postgres", "--unheard_of_key", "validation"])(text) == text
    assert Masker(["--password", "postgres"])("postgres is wrong") == "*** is wrong"


@pytest.mark.parametrize(
    "piece", ["a", "a:", "ab://c:", "ab:/", "token=", "token:", "--token ", "'", " /token=a", "ab://?"]
)
def test_a_huge_message_does_not_hold_the_supervisor_up(piece):
    began = time.process_time()
    mask(piece * (200_000 // len(piece)))
    assert time.process_time() - began < 3


def test_an_old_log_is_masked_as_it_is_read(tmp_path, capsys):
    story = Story().start(command=["train.py", "--hub_token", SECRET])
    story.launch(1)
    url = f"sftp://me:other{SECRET}@host/a/step-1.pt"
    story.tell(Kind.CHECKPOINT, f"saved step 1 to {url}", step=1, path=url, seconds=0.1)
    story.tell(Kind.JOB_ENDED, f"{SECRET} is wrong", outcome=Outcome.FAILED, status=1, detail=f"ValueError: {SECRET}")
    story.write(tmp_path)
    assert [cli.main([*words, str(tmp_path)]) for words in (["status"], ["status", "--json"], ["report"])] == [0] * 3
    for shown in (capsys.readouterr().out, (tmp_path / "report.html").read_text()):
        assert "--hub_token" in shown and "*** is wrong" in shown and SECRET not in shown


@pytest.mark.parametrize(
    "flags",
    [
        f"--rdzv-endpoint https://me:a,{SECRET}@127.0.0.1:1",
        f"--rdzv-endpoint http://127.0.0.1:1?token={SECRET}",
        f"--rdzv-conf password={SECRET},user",
        f"--rdzv-conf key={SECRET}",
    ],
)
def test_a_refused_flag_is_not_echoed(flags, capsys):
    assert cli.main(["run", "--nnodes", "2", "--rdzv-backend", "etcd", *flags.split(), __file__]) == 2
    assert SECRET not in capsys.readouterr().err


def test_a_notice_commands_complaint_is_masked_before_it_is_cut():
    warnings = []
    notices = Notices(f"TOKEN={SECRET}; printf '%0195d %s' 0 $TOKEN >&2; exit 3", warnings.append)
    until(lambda: notices.has_come(0.0) or warnings)
    notices.close()
    assert "0 ***)" in warnings[0]


class Vault(MemoryFileSystem):
    """A store that wants a password, and quotes a wrong one."""

    protocol, cachable = "vault", False

    @staticmethod
    def _get_kwargs_from_urls(url):
        return {"password": url.rpartition("@")[0].removeprefix("vault://me:")}

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.rpartition("@")[2])

    def ls(self, path, **options):
        if (password := self.storage_options["password"]) != f"open {SECRET}":
            raise PermissionError(f"{password} is not the password") from ValueError(password)
        return super().ls(path, **options)


def test_the_real_url_is_opened_and_the_masked_one_is_shown(capsys, monkeypatch):
    fsspec.register_implementation("vault", Vault, clobber=True)
    monkeypatch.setattr(Vault, "store", {})
    monkeypatch.setattr(Vault, "pseudo_dirs", [""])
    run = f"vault://me:open {SECRET}@host/run"
    script = Script(f"{run}/checkpoints").train(2)
    assert reknit.load_checkpoint(run)["state"] == script.state
    assert Script(f"{run}/checkpoints").train(3).trained == [3]
    assert cli.main(["checkpoint", "list", run]) == cli.main(["checkpoint", "rollback", run, "2"]) == 0
    assert cli.main(["checkpoint", "list", f"{run}/absent"]) == 2
    shown = "".join(capsys.readouterr())
    assert "vault://***:***@host/run/checkpoints/step-" in shown and SECRET not in shown

    with pytest.raises(reknit.UsageError, match=r"vault:/\*\*\*:\*\*\*@host/run, which would be a local folder"):
        Script(Path(run))
    wrong = run.replace("open", "shut")
    for use in (Script, reknit.load_checkpoint):
        with pytest.raises(reknit.ReknitError, match=r"@host/run: \*\*\* is not the password") as caught:
            use(wrong)
        assert SECRET not in "".join(traceback.format_exception(caught.value))

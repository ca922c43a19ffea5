import hashlib
import json
import shutil

import httpx2
import pytest
from huggingface_hub import constants
from stand_in_hub import READER, WRITER, Repo, StandInHub
from tiny_models import chain_data, command, random_chain, snapshot

import onnxpress
from onnxpress import OnnxpressError

REPO = "me/model"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("push")
    model = random_chain(folder / "source/chain.onnx")
    assert onnxpress.build(model, folder / "bundle", precision="fp32,fp16", data=chain_data()).passed
    return folder / "bundle"


@pytest.fixture
def bundle(built, tmp_path):
    return shutil.copytree(built, tmp_path / "bundle")


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    server = StandInHub()
    send = httpx2.Client.send

    def send_only_to_the_stand_in(client, request, **options):
        if not str(request.url).startswith(f"{server.url}/"):
            pytest.fail(f"A request for {request.url} would leave the stand-in.")
        return send(client, request, **options)

    monkeypatch.setattr(httpx2.Client, "send", send_only_to_the_stand_in)
    # The client works out both of these from HF_ENDPOINT as it is imported.
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
    monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
    monkeypatch.setenv("HF_TOKEN", WRITER)
    yield server
    server.stop()


def edit_manifest(bundle, change):
    content = json.loads((bundle / "onnxpress.json").read_text())
    change(content)
    (bundle / "onnxpress.json").write_text(json.dumps(content))


def drop_fp16(content):
    del content["hashes"][content["models"].pop("fp16")["path"]]


def test_what_arrives_is_a_bundle_that_verifies(hub, bundle, tmp_path):
    (bundle / "secret.csv").write_text("private")
    before = snapshot(bundle)
    result = onnxpress.push(bundle, REPO)
    repo = hub.repos[REPO]
    assert (len(repo.commits), repo.private, result.commit) == (1, False, repo.head)
    assert {name: len(content) for name, content in repo.files.items() if name != ".gitattributes"} == result.files
    assert {path.as_posix() for path in before} - set(repo.files) == {"secret.csv"}
    assert f"hf download {REPO} ".encode() in repo.files["README.md"]
    assert snapshot(bundle) == before
    for name, content in repo.files.items():
        (tmp_path / "copy" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "copy" / name).write_bytes(content)
    assert onnxpress.verify(tmp_path / "copy").passed


@pytest.mark.parametrize("is_old", [False, True])
def test_a_report_that_may_quote_data_goes_only_when_asked_for(hub, bundle, is_old):
    (bundle / "report.html").write_bytes(content := b"<p>My own sample</p>")
    if is_old:  # it is as its build wrote it
        edit_manifest(bundle, lambda it: it["hashes"].update({"report.html": hashlib.sha256(content).hexdigest()}))
    assert "--with-report" in onnxpress.push(bundle, REPO).notes[0]
    assert "report.html" not in hub.repos[REPO].files
    onnxpress.push(bundle, REPO, with_report=True)
    assert hub.repos[REPO].files["report.html"] == content


def test_the_command(hub, bundle, capsys):
    done = command(capsys, "push", bundle, REPO, "--private", "--with-report")
    assert done.status == 0
    assert f"{hub.url}/{REPO}, which is private" in done.out
    assert hub.repos[REPO].private
    assert "report.html" in hub.repos[REPO].files
    again = json.loads(command(capsys, "push", bundle, REPO, "--with-report", "--json").out)
    assert again["private"]
    assert "no commit was made" in again["notes"][-1]
    assert len(hub.repos[REPO].commits) == 1


def test_a_dry_run_needs_no_token_and_sends_nothing(hub, bundle, capsys, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    done = command(capsys, "push", bundle, REPO, "--dry-run")
    assert (done.status, hub.requests) == (0, [])
    assert "onnx/model_fp16.onnx" in done.out
    assert "Would push" in done.out


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda bundle: (bundle / "onnx/model.onnx").write_bytes(b"other"), "model.onnx has changed"),
        (lambda bundle: (bundle / "config.json").unlink(), "config.json is missing"),
        (lambda bundle: edit_manifest(bundle, lambda m: m["models"]["fp16"].update(passed=False)), "fp16 fell short"),
        (lambda bundle: edit_manifest(bundle, lambda m: m["models"]["fp16"].update(passed=None)), "was not checked"),
    ],
)
def test_a_faulty_bundle_goes_only_by_force(hub, bundle, damage, said):
    damage(bundle)
    for dry_run in (True, False):
        with pytest.raises(OnnxpressError, match=f"{said}.*--force"):
            onnxpress.push(bundle, REPO, dry_run=dry_run)
    assert hub.requests == []
    assert said in onnxpress.push(bundle, REPO, force=True).notes[0]
    sent, own = (
        json.loads(text) for text in (hub.repos[REPO].files["onnxpress.json"], (bundle / "onnxpress.json").read_text())
    )
    assert (sent["hashes"], sent["models"]) == (own["hashes"], own["models"])  # so the fault still shows


def test_the_card_may_be_edited_between_pushes(hub, bundle):
    for text in ("Mine", "Mine, and better"):
        (bundle / "README.md").write_text(text)
        onnxpress.push(bundle, REPO)
        assert hub.repos[REPO].files["README.md"] == text.encode()


def test_only_our_own_stale_files_are_removed(hub, bundle):
    onnxpress.push(bundle, REPO, with_report=True)
    files = hub.repos[REPO].files
    files |= {"notes.txt": b"theirs", "onnx/other.onnx": b"theirs", "report.html": b"ours, but edited there"}
    edit_manifest(bundle, drop_fp16)
    assert onnxpress.push(bundle, REPO, force=True).removed == ("onnx/model_fp16.onnx",)
    assert {"notes.txt", "onnx/other.onnx", "report.html", ".gitattributes"} <= set(files)
    assert "onnx/model_fp16.onnx" not in files


@pytest.mark.parametrize("name", ["README.md", "onnx/model.onnx", "onnxpress.json"])
@pytest.mark.parametrize("pushed_before", [False, True])
def test_other_peoples_files_are_replaced_only_by_force(hub, bundle, name, pushed_before):
    if pushed_before:
        onnxpress.push(bundle, REPO)
    files = hub.repos.setdefault(REPO, Repo()).files
    files[name] = b"theirs"
    with pytest.raises(OnnxpressError, match=f"holds {name}, which onnxpress did not write"):
        onnxpress.push(bundle, REPO)
    assert files[name] == b"theirs"
    onnxpress.push(bundle, REPO, force=True)
    assert files[name] != b"theirs"


def test_private_never_lands_in_a_public_repository(hub, bundle):
    hub.repos[REPO] = Repo(private=False)
    with pytest.raises(OnnxpressError, match="exists and is public"):
        onnxpress.push(bundle, REPO, private=True, force=True)
    assert (hub.objects, hub.repos[REPO].commits) == ({}, [])


@pytest.mark.parametrize(
    ("token", "repo", "said"),
    [
        ("", REPO, "needs a Hugging Face token"),
        ("expired", REPO, "does not accept your token"),
        (READER, REPO, "may not write to me/model"),
        (READER, "me/existing", "may not write to me/existing"),
        (WRITER, "someone/model", "may not write to someone/model"),
        (WRITER, "model", "owner/name"),
        (WRITER, "a/b/../c", "owner/name"),
    ],
)
def test_refusals_say_what_to_do(hub, bundle, capsys, monkeypatch, token, repo, said):
    hub.repos["me/existing"] = Repo()
    monkeypatch.setenv("HF_TOKEN", token)
    done = command(capsys, "push", bundle, repo)
    assert (done.status, done.out) == (2, "")
    assert said in done.err
    assert not any(repo.commits for repo in hub.repos.values())


def test_no_network(hub, bundle):
    hub.stop()
    with pytest.raises(OnnxpressError, match=r"Cannot reach .* Check the network"):
        onnxpress.push(bundle, REPO)


def test_a_broken_card_is_named(bundle):
    (bundle / "README.md").write_text("---\ntags: [\n---\nText")
    with pytest.raises(OnnxpressError, match=r"README\.md.*the YAML is broken"):
        onnxpress.push(bundle, REPO)


def test_a_commit_by_someone_else_meanwhile_stops_ours(hub, bundle):
    hub.before_commit = lambda: hub.repos[REPO].files.update({"config.json": b"theirs"})
    with pytest.raises(OnnxpressError, match="during the upload"):
        onnxpress.push(bundle, REPO)
    assert hub.repos[REPO].files["config.json"] == b"theirs"


def test_files_that_the_repository_ignores_do_not_vanish_unseen(hub, bundle):
    hub.repos[REPO] = Repo(ignored=("onnx/model.onnx",))
    with pytest.raises(OnnxpressError, match=r"left onnx/model\.onnx out"):
        onnxpress.push(bundle, REPO)

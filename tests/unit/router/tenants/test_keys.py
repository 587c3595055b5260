"""The key file: what it may say, and what a change to it does."""

import hashlib
import os

import pytest

from baton.cli.options import parse
from baton.cli.parser import UsageError
from baton.router.settings import RouterSettings
from baton.router.tenants import keys as keys_module
from baton.router.tenants.keys import Keys

ALICE = '[alice]\nkey = "sk-secret"\n'
BOB = '[bob]\nkey = "sk-bob"\n'
BAD = {
    "": "has no tenant",
    "[alice]\nkey = sk-secret": "not valid TOML (at line 2",
    '[alice]\nkey =\xa0"sk-secret"': "has a no-break space",
    "[sk-secret]\n[sk-secret]": "not valid TOML",
    "[sk-secret]\nweight = 1": "entry 1 must be",
    'sk-secret = "alice"': "entry 1 must be",
    '[sk-secret]\nkey = "sk-secret"': "names are public",
    '["a\\nb"]\nkey = "sk-secret"': "the name of entry 1",
    '[alice]\nkey = ""': "key in [alice] must be printable",
    '[alice]\nkey = "sk-secret two"': "key in [alice] must be printable",
    "[alice]\nkey = [[1]]": "key in [alice] must be a string",
    ALICE + "sk-secret = 1": "[alice] has a field other than",
    ALICE + "weight = nan": "weight in [alice]",
    ALICE + 'weight = "3"': "to 1000, without quotes",
    ALICE + "tokens_per_minute = 0": "tokens_per_minute in [alice]",
    ALICE + "requests_per_minute = true": "requests_per_minute in [alice]",
    ALICE + 'admin = "false"': "admin in [alice]",
    ALICE + '[bob]\nkey = "sk-secret"': "[alice] and [bob] have the same key",
}


def save(path, text):
    """Write a file that has long been left alone."""
    path.write_bytes(text.encode())
    os.utime(path, (0, 0))


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(keys_module, "_LOOK_SECONDS", 0)
    save(tmp_path / "keys.toml", ALICE)
    return tmp_path / "keys.toml"


def keys_of(file, *flagged):
    return Keys(RouterSettings(api_key=flagged, api_key_file=str(file)), lambda names: None)


def admitted(keys):
    keys.refresh()
    return [tenant.name for tenant in map(keys.tenant_of, ("sk-secret", "sk-bob", "")) if tenant]


@pytest.mark.parametrize(("text", "cause"), BAD.items())
def test_a_bad_file_stops_the_start_with_its_cause_and_no_key(file, text, cause):
    save(file, text)
    with pytest.raises(UsageError) as raised:
        parse(["router", f"--api-key-file={file}"])
    assert cause in str(raised.value) and "sk-secret" not in str(raised.value)


@pytest.mark.parametrize("command", ["router", "serve", "doctor"])
def test_the_file_alone_closes_the_server_and_an_empty_variable_does_not_open_it(file, command, monkeypatch):
    assert parse([command, f"--api-key-file={file}"]).router.needs_key
    monkeypatch.setenv("BATON_API_KEY_FILE", "")
    with pytest.raises(UsageError, match="cannot be read"):
        parse([command])


def test_a_tenants_keys_are_one_tenant_through_a_rotation_and_as_windows_saves_them(file):
    keys = keys_of(file)
    before = keys.tenant_of("sk-secret")
    save(file, '\ufeff[alice]\r\nkey = ["one", "two"]\r\nweight = 3\r\n')
    keys.refresh()
    assert keys.tenant_of("one") == keys.tenant_of("two")
    assert (keys.tenant_of("one").id, keys.tenant_of("one").weight) == (before.id, 3)


def test_a_flags_key_keeps_its_id_and_rights_beside_the_file(file, caplog):
    tenant = keys_of(file, "other", "sk-secret").tenant_of("sk-secret")
    assert (tenant.id, tenant.name, tenant.admin) == (hashlib.sha256(b"sk-secret").hexdigest()[:32], "api-key:2", True)
    assert "the file does not govern it" in caplog.text


@pytest.mark.parametrize("how", ["in place", "rename", "link"])
def test_keys_are_added_and_revoked_however_the_file_is_replaced(file, tmp_path, how):
    link = tmp_path / "link"
    link.symlink_to(file)
    keys = keys_of(parse(["router", f"--api-key-file={link}"]).router.api_key_file)
    save(file if how == "in place" else tmp_path / "new", BOB)
    if how == "rename":
        (tmp_path / "new").replace(file)
    if how == "link":
        link.unlink()
        link.symlink_to(tmp_path / "new")
    assert admitted(keys) == ["bob"]


@pytest.mark.parametrize("text", [None, "", '[bob]\nkey = "sk-b'])
def test_a_file_that_goes_bad_keeps_the_last_good_keys_and_is_logged_once(file, caplog, text):
    keys = keys_of(file)
    file.unlink() if text is None else save(file, text)
    assert admitted(keys) == admitted(keys) == ["alice"]
    assert caplog.text.count("the key file is bad") == 1
    save(file, "[alice]\nkey = []")
    assert admitted(keys) == []


def test_a_file_that_is_still_being_written_is_not_used_even_if_it_is_valid(file, monkeypatch):
    monkeypatch.setattr(keys_module, "_SETTLE_SECONDS", 3600)
    keys = keys_of(file)
    file.write_text(BOB)
    assert admitted(keys) == ["alice"]
    save(file, BOB + ALICE)
    assert admitted(keys) == ["alice", "bob"]

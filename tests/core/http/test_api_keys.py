import shutil

import pytest

from llm_core.errors import SettingError
from llm_core.http.api_keys import ApiKeyStore


def test_find_owner_accepts_only_exact_bearer_key():
    keys = ApiKeyStore(["alpha", "密钥"])
    assert keys.find_owner(b"Bearer alpha") == keys.find_owner(b"bearer  alpha ") == "key-1"
    assert keys.find_owner("Bearer 密钥".encode()) == "key-2"
    for header in (b"", b"Bearer", b"Bearer ", b"alpha", b"Basic alpha", b"Bearer alph", b"\xff"):
        assert keys.find_owner(header) is None
    assert keys.is_required
    assert not ApiKeyStore().is_required


def test_key_store_trims_files_and_uses_file_name_as_owner(tmp_path):
    (tmp_path / "search").write_bytes(b"\xef\xbb\xbf one\r\n")
    (tmp_path / "blank").write_text("\n")
    (tmp_path / ".hidden").write_text("two")
    (tmp_path / "..data").mkdir()
    keys = ApiKeyStore(directory=tmp_path)
    assert keys.find_owner(b"Bearer one") == "search"
    assert keys.find_owner(b"Bearer two") is keys.find_owner(b"Bearer ") is None


def test_key_store_rejects_all_keys_when_directory_is_removed(tmp_path):
    (tmp_path / "search").write_text("one")
    keys = ApiKeyStore(directory=tmp_path)
    shutil.rmtree(tmp_path)
    keys.reload()
    assert keys.is_required
    assert keys.find_owner(b"Bearer one") is None
    with pytest.raises(SettingError, match=r"API_KEYS_DIR.*cannot be read"):
        ApiKeyStore(directory=tmp_path)

import pytest

from llm_core.errors import ModelError
from llm_core.model_files.file_io import read_json


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "line 2, column 1: it is empty"),
        ('{"model_id": "a"', "ends unexpectedly"),
        ('```json\n{"model_id": "a"}\n```', "line 1, column 1: remove the ``` lines"),
        ('{\n  // the name\n  "model_id": "a"}', "line 2, column 3: remove the comment"),
        ('{"model_id": "a"} # ours', "remove the comment"),
        ('{"model_id": "a",\r\n}', "comma"),
        ("{“model_id”: “a”}", "plain double quotes"),
        ("{'model_id': 'a'}", "plain double quotes"),
        ('{"model_id"："百川"}', "column 12: replace this full-width mark"),
        ('{"model_id":\xa0"a"}', "no-break or wide space"),
        ('{\u3000"model_id": "a"}', "no-break or wide space"),
        ('{"model_id" "a"}', "Expecting ':'"),
    ],
)
def test_read_json_describes_common_syntax_errors(tmp_path, text, message):
    (path := tmp_path / "typed.json").write_bytes(text.encode())
    with pytest.raises(ModelError, match=message):
        read_json(path)

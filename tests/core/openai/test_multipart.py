import pytest
from hypothesis import given
from hypothesis import strategies as st
from urllib3 import encode_multipart_formdata

from llm_core.errors import RequestError
from llm_core.openai.multipart import MAX_FIELD_BYTES, MAX_PARTS, MultipartForm

BOUNDARY = "----boundary"


def encode_form(fields):
    return encode_multipart_formdata(fields, BOUNDARY)[0]


@given(
    st.lists(st.sampled_from([b"\r\n", b"--", b"\r\n------boundar", b"\0\xff", b'name="model"']))
)
def test_file_content_is_returned_unchanged(fragments):
    content = b"".join(fragments)
    form = MultipartForm(encode_form([("file", ('a"; name="model', content)), ("model", "模型")]))
    assert (form.get_file("file"), form.get_texts("model")) == (content, ["模型"])


def test_unquoted_names_and_leading_line_break_are_accepted():
    body = b"\r\n--b\r\ncontent-disposition: form-data; name=model\r\n\r\nx\r\n--b--"
    assert MultipartForm(body).get_text("model") == "x"


def test_trailer_replaces_a_field():
    body = encode_form([("model", "old"), ("file", ("a.wav", b"audio"))])
    form = MultipartForm(body)
    updated = body[: form.closing_delimiter_offset] + form.encode_trailer({"model": "new"})
    assert updated == encode_form(
        [("model", "old"), ("file", ("a.wav", b"audio")), ("model", "new")]
    )
    assert MultipartForm(updated).get_text("model") == "new"
    with pytest.raises(RequestError, match="contains the multipart boundary"):
        form.encode_trailer({"model": f"--{BOUNDARY}"})


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b'{"model": "a"}', "must be multipart/form-data"),
        (encode_form({"model": "a"})[:-8], "ends before its closing boundary"),
        (encode_form([("a", "b")] * (MAX_PARTS + 1)), "more than 64 parts"),
        (encode_form({"a" * 5000: "b"}), "over 4096 bytes"),
        (b"--b\r\nContent-Type: text/plain\r\n\r\nx\r\n--b--", "has no name"),
        (b"--b\r\nContent-Disposition: form-data; a*=b; a*0=c\r\n\r\nx\r\n--b--", "has no name"),
        (encode_form({"model": "a" * (MAX_FIELD_BYTES + 1)}), "model is larger than 64 KiB"),
        (encode_form({"model": b"\xff"}), "model is not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_body_is_rejected_with_its_cause(body, expected):
    with pytest.raises(RequestError, match=expected):
        MultipartForm(body).get_text("model")

import json
import logging

import pytest

from draftwire.telemetry.logs import Lines

RECORD = logging.makeLogRecord(
    {"msg": "drafter %s", "args": ('a\n"b\x1b',), "levelname": "INFO", "fields": {"code": "OK"}}
)


def test_a_record_is_one_json_object_on_one_line():
    [line] = Lines("verifier", as_json=True).format(RECORD).splitlines()
    fields = json.loads(line)
    assert fields.pop("time").endswith("+00:00")
    assert fields == {
        "service": "draftwire-verifier",
        "level": "INFO",
        "message": 'drafter a\n"b\x1b',
        "code": "OK",
    }


def test_a_terminal_gets_no_control_characters():
    assert Lines("verifier", as_json=False).format(RECORD).endswith('drafter a\\n"b\\x1b code=OK')


def test_an_exception_is_logged_without_its_messages():
    secret = "swordfish"
    with pytest.raises(ValueError, match=secret) as caught:
        raise ValueError(secret) from KeyError(secret)
    record = logging.makeLogRecord({"exc_info": (caught.type, caught.value, caught.tb)})
    logged = json.loads(Lines("verifier", as_json=True).format(record))["exception"]
    assert all(each in logged for each in ("KeyError", "ValueError", __file__))
    assert secret not in logged

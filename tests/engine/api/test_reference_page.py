from pd_engine.api.errors import STATUS
from pd_engine.protocol.errors import Code
from tests.support.http_reference import PAGE, current_page


def test_the_generated_tables_are_current():
    assert PAGE.read_text() == current_page(), "run: python -m tests.support.http_reference"


def test_every_error_code_is_listed_with_its_status():
    assert [code for code in Code if f"| `{code}` | {STATUS[code]} |" not in PAGE.read_text()] == []

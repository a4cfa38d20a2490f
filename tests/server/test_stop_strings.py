from hypothesis import given
from hypothesis import strategies as st

from pagefit.server.job import Piece, text_of
from pagefit.server.stop_strings import StopStrings

words = st.text("abc", max_size=4)


@given(stops=st.lists(words.filter(bool), max_size=3), texts=st.lists(words))
def test_any_tokens_give_the_text_before_the_first_stop(stops, texts):
    matcher, seen, shown = StopStrings(stops), "", ""
    for text in texts:
        seen += text
        shown += text_of(matcher.push(Piece(0, b"", text)))
        if found := [seen.index(stop) for stop in stops if stop in seen]:
            assert matcher.hit in stops
            assert shown == seen[: min(found)]
            return
        assert matcher.hit is None
        if not any(stop.startswith(seen[i:]) for stop in stops for i in range(len(seen))):
            assert shown == seen  # nothing is held without a reason
    assert shown + text_of(matcher.flush()) == seen

import os
from contextlib import closing

from cogexp.runtime.llama.child import Child


def test_each_call_of_one_child_has_its_own_log():
    log = []
    with closing(Child()) as child:
        for line in (b"first\n", b"second\n"):
            child.call(os.write, 2, line, log=log)
    assert log == ["first", "second"]

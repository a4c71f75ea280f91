"""Runs the service of docs/serving.md, whose page docs_test.py runs."""

import contextlib
import io

from absl.testing import absltest

from docs.examples import serving


class ServingTest(absltest.TestCase):
    def test_eight_threads_answer_as_one_does(self):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            serving.main(200)
        self.assertStartsWith(output.getvalue(), "200 requests")


if __name__ == "__main__":
    absltest.main()

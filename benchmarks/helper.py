"""The far end of `harness.Helper`: pickled calls come in, and pickled results go out."""

import pickle
import sys

if __name__ == "__main__":
    requests, replies, sys.stdout = sys.stdin.buffer, sys.stdout.buffer, sys.stderr
    while requests.peek(1):
        function, args = pickle.load(requests)
        pickle.dump(function(*args), replies)
        replies.flush()

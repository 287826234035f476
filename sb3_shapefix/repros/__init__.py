"""One small scenario per upstream fault, shared by the command line, the tests, the docs and the patches."""

#!/bin/sh
# Prints a Python 3.13 that runs, or fails if there is none.
for python in python3.13 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.13*/bin/python; do
  "$python" -c "" 2> /dev/null && echo "$python" && exit
done
exit 1

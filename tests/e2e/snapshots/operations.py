"""Applies the file operations in its arguments to the working directory. Prints how each ended, and then every file."""

import errno
import os
import stat
import sys


def write(path, text, mode="w"):
    with open(path, mode) as file:
        file.write(text)


def delete(path, _):
    if stat.S_ISDIR(os.lstat(path).st_mode):
        for name in sorted(os.listdir(path)):
            delete(f"{path}/{name}", None)
        os.rmdir(path)
    else:
        os.unlink(path)


def describe(directory):
    for name in sorted(os.listdir(directory)):
        path = f"{directory}/{name}"
        mode = os.lstat(path).st_mode
        if stat.S_ISLNK(mode):
            print(path, "->", os.readlink(path))
        elif stat.S_ISDIR(mode):
            print(path, stat.filemode(mode))
            describe(path)
        else:
            with open(path) as file:
                print(path, stat.filemode(mode), file.read())


OPERATIONS = {
    "write": write,
    "append": lambda path, text: write(path, text, "a"),
    "delete": delete,
    "mkdir": lambda path, _: os.makedirs(path),
    "chmod": lambda path, mode: os.chmod(path, int(mode, 8)),
    "symlink": lambda path, target: os.symlink(target, path),
    "rename": os.rename,
}

os.umask(0o022)
for step in sys.argv[1:]:
    operation, path, argument = step.split()
    try:
        OPERATIONS[operation](path, argument)
        print(step, "ok")
    except OSError as error:
        print(step, errno.errorcode[error.errno])
describe(".")

"""Makes file calls of every kind that the guard intercepts, and prints the result of each."""

import ctypes
import errno
import fcntl
import os
import signal
import stat
import subprocess
import threading
from os import O_APPEND, O_CREAT, O_EXCL, O_NOFOLLOW, O_NONBLOCK, O_RDONLY, O_RDWR, O_TRUNC, O_WRONLY

libc = ctypes.CDLL(None, use_errno=True)


def show(call, *arguments, **options):
    try:
        result = call(*arguments, **options)
    except OSError as error:
        result = errno.errorcode[error.errno]
    print(call.__name__, ascii(arguments)[:60], result)


def opened(path, flags, mode=0o666, **options):
    descriptor = os.open(path, flags, mode, **options)
    facts = os.fstat(descriptor)
    status = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (O_APPEND | O_NONBLOCK | O_RDWR | O_WRONLY)
    os.close(descriptor)
    return descriptor, stat.filemode(facts.st_mode), facts.st_size, status


def raw(name, *arguments):
    return getattr(libc, name)(*arguments) >= 0 or errno.errorcode[ctypes.get_errno()]


os.mkdir("scratch")
os.chdir("scratch")
os.makedirs("folder/inner")
with open("file", "w") as file:
    file.write("content")
for name, target in [("dangling", "made"), ("loop", "loop"), ("to-file", "file"), ("to-folder", "folder/inner")]:
    os.symlink(target, name)

paths = ["file", "file/", "file/x", "folder", "folder/.", "missing/x", "new/", "loop", "", "to-folder/../up"]
for path in paths:
    show(opened, path, O_WRONLY)
    show(os.mkdir, path)
for path in ["folder", "missing/x", "other/", "loop", "to-folder/../é", "dangling"]:
    show(opened, path, O_WRONLY | O_CREAT | O_EXCL)
    show(opened, path, O_WRONLY | O_CREAT)
show(os.mkdir, "x" * 300)
show(os.mkdir, "x/" * 3000)
show(opened, "to-file", O_WRONLY | O_NOFOLLOW)
show(opened, "to-file", O_RDWR | O_APPEND)
show(opened, "relative", O_WRONLY | O_CREAT, dir_fd=os.open("folder", O_RDONLY))
show(opened, "relative", O_WRONLY | O_CREAT, dir_fd=99)
show(opened, "read-only", O_WRONLY | O_CREAT, 0o444)
show(opened, "/dev/null", O_WRONLY | O_CREAT | O_TRUNC)
show(opened, "/dev/tty", O_RDWR)
show(opened, "/proc/self/comm", O_WRONLY)
show(raw, "open", None, O_WRONLY)
show(raw, "creat", b"created", 0o640)
show(os.truncate, "to-file", 3)
show(os.truncate, "folder", 0)
show(opened, "file", O_RDWR)
show(opened, "file", O_RDONLY | O_TRUNC)

for umask in [0o000, 0o002, 0o077, 0o022]:
    os.umask(umask)
    show(opened, f"file-{umask}", O_WRONLY | O_CREAT)
    os.mkdir(f"folder-{umask}")
    os.mkfifo(f"pipe-{umask}")

show(os.link, "file", "hard")
show(os.link, "file", "hard")
show(os.link, "folder", "hard-folder")
show(os.link, "to-file", "hard-link", follow_symlinks=False)
show(raw, "linkat", -100, b"/proc/self/fd/%d" % os.open("file", O_RDONLY), -100, b"named", 0x400)
show(os.symlink, "anywhere", "file")
show(os.rename, "missing", "other")
show(os.rename, "file", "folder")
show(os.rename, "folder", "folder/inner/below")
show(os.rename, "folder-0/", "renamed/")
show(raw, "renameat2", -100, b"file", -100, b"created", 1)
show(raw, "renameat2", -100, b"made", -100, b"folder-2", 2)

show(opened, "pipe-0", O_WRONLY | O_NONBLOCK)
writer = threading.Thread(target=lambda: os.write(os.open("pipe-0", O_WRONLY), b"through a pipe"))
writer.start()
os.mkdir("while-the-writer-waits")
print(os.read(os.open("pipe-0", O_RDONLY), 100))
writer.join()

# A signal interrupts the wait for a reader.
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
show(raw, "open", b"pipe-2", O_WRONLY)
signal.setitimer(signal.ITIMER_REAL, 0)

# A program can run as soon as its writer has closed it.
for number in range(100):
    with open("/tmp/program", "w") as program:
        program.write(f"#!/bin/sh\nexit {number}")
    os.chmod("/tmp/program", 0o755)
    assert subprocess.call("/tmp/program") == number

# As ssh-agent does. The guard must still be able to read this process's paths.
libc.prctl(4, 0, 0, 0, 0)
show(os.mkdir, "after-prctl")

for folder, folders, files in sorted(os.walk(".")):
    for name in sorted(folders + files):
        print(ascii(f"{folder}/{name}"), stat.filemode(os.lstat(f"{folder}/{name}").st_mode))

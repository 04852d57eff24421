// Preloaded, it makes the folder in STAND_IN_DRIVE act as Google Drive does: a trash, no links and no locks.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static int holds(int handle) {
    struct stat drive, own;
    const char *root = getenv("STAND_IN_DRIVE");
    return root && !stat(root, &drive) && !fstat(handle, &own) && own.st_dev == drive.st_dev;
}

static int on_drive(int folder, const char *path) {
    char parent[PATH_MAX];
    const char *slash = strrchr(path, '/');
    snprintf(parent, sizeof parent, "%.*s.", slash ? (int)(slash - path + 1) : 0, path);
    int handle = openat(folder, parent, O_PATH), found = holds(handle);
    close(handle);
    return found;
}

static int trashed(int folder, const char *path) {
    struct stat file;
    char target[PATH_MAX];
    if (!on_drive(folder, path) || fstatat(folder, path, &file, AT_SYMLINK_NOFOLLOW) || !S_ISREG(file.st_mode)) return 0;
    snprintf(target, sizeof target, "%s/.Trash/%lu", getenv("STAND_IN_DRIVE"), file.st_ino);
    return !syscall(SYS_renameat2, folder, path, AT_FDCWD, target, 0);
}

static int refuse(void) { errno = EOPNOTSUPP; return -1; }

int unlinkat(int folder, const char *path, int flags) { return trashed(folder, path) ? 0 : syscall(SYS_unlinkat, folder, path, flags); }
int unlink(const char *path) { return unlinkat(AT_FDCWD, path, 0); }
int rename(const char *from, const char *to) {
    if (!access(from, F_OK)) trashed(AT_FDCWD, to);
    return syscall(SYS_renameat2, AT_FDCWD, from, AT_FDCWD, to, 0);
}
int linkat(int a, const char *from, int b, const char *to, int flags) { return on_drive(b, to) ? refuse() : syscall(SYS_linkat, a, from, b, to, flags); }
int link(const char *from, const char *to) { return linkat(AT_FDCWD, from, AT_FDCWD, to, 0); }
int symlink(const char *from, const char *to) { return on_drive(AT_FDCWD, to) ? refuse() : syscall(SYS_symlinkat, from, AT_FDCWD, to); }
int flock(int handle, int operation) { return holds(handle) ? refuse() : syscall(SYS_flock, handle, operation); }

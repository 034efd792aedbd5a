/* What the two stand-ins share: a folder, with a file for each setting and a locked file for each context. */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#define MIB (1ull << 20)

static const char* path_of(const char* name) {
    static __thread char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("FAKE_GPUS"), name);
    return path;
}

static long setting(const char* name, long value) {
    FILE* file = fopen(path_of(name), "r");
    if (file) {
        fscanf(file, "%ld", &value);
        fclose(file);
    }
    return value;
}

/* The standalone folder as its two programs see it: where it is, and whether it is whole.
 * They are linked statically, so no library or variable of an image or a host can break them. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <unistd.h>

enum { REFUSED = 125, CANNOT_RUN = 126, NOT_FOUND = 127 };

static char *format(const char *pattern, ...) {
    char *text;
    va_list values;
    va_start(values, pattern);
    if (vasprintf(&text, pattern, values) < 0) _exit(REFUSED);
    va_end(values);
    return text;
}

/* Return the real folder of this program, whatever link led to it. It needs no /proc. */
static char *own_folder(void) {
    static char path[PATH_MAX];
    if (*path) return path; /* a link to the folder may have moved on to a new build since */
    const char *started = (const char *)getauxval(AT_EXECFN);
    if (!realpath(started, path)) snprintf(path, sizeof path, "%s", started);
    char *slash = strrchr(path, '/');
    if (slash) *slash = '\0';
    else strcpy(path, ".");
    return path;
}

/* The name of this build, once first_damaged_file has read it. */
static char build_name[65];

/* Return a file of the folder that is missing or cut off, or NULL if the folder is whole.
 *
 * scripts/build-standalone lists them in `contents`: a line "build NAME", a line "SIZE PATH" for each file, and a line
 * "end", which shows that the list itself is whole. Sizes take a few milliseconds to check, unlike digests. */
static const char *first_damaged_file(void) {
    FILE *list = fopen(format("%s/contents", own_folder()), "re");
    if (!list) return "contents";
    const char *damaged = "contents";
    char line[PATH_MAX], path[2 * PATH_MAX];
    bool has_name = fscanf(list, "build %64s ", build_name) == 1;
    while (has_name && fgets(line, sizeof line, list)) {
        if (strcmp(line, "end\n") == 0) {
            damaged = NULL;
            break;
        }
        char *name, *line_end = strchr(line, '\n');
        long long size = strtoll(line, &name, 10);
        if (!line_end || *name++ != ' ') break;
        *line_end = '\0';
        snprintf(path, sizeof path, "%s/%s", own_folder(), name);
        struct stat found;
        if (stat(path, &found) != 0 || found.st_size != size) {
            damaged = format("%s", name);
            break;
        }
    }
    fclose(list);
    return damaged;
}

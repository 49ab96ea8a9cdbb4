/* The OCI runtime. It lets deploy/runtime.py edit a new container's config, and then becomes the real runtime. */
#include "python.h"

/* Only a first look, which spares every other call a Python. */
static bool may_create(char **words) {
    for (; *words; words++)
        if (strcmp(*words, "create") == 0 || strcmp(*words, "run") == 0) return true;
    return false;
}

/* With no Python to parse the config, this looks for the variable in its text. */
static bool is_strict(char **words) {
    const char *bundle = ".";
    for (; *words; words++) {
        if ((strcmp(*words, "--bundle") == 0 || strcmp(*words, "-b") == 0) && words[1]) bundle = words[1];
        if (strncmp(*words, "--bundle=", 9) == 0) bundle = *words + 9;
    }
    FILE *config = fopen(format("%s/config.json", bundle), "re");
    char *text = NULL;
    size_t size = 0;
    if (!config || getdelim(&text, &size, '\0', config) < 0) return false;
    for (const char *const *yes = YES; *yes; yes++)
        if (strcasestr(text, format("\"NUMALAUNCH_STRICT=%s\"", *yes))) return true;
    return false;
}

/* Say why on stderr and in the JSON log, which is where containerd and Docker look. `reason` needs no escaping. */
static int refuse(char **words, const char *reason) {
    fprintf(stderr, "numalaunch-runc: %s\n", reason);
    for (; *words; words++) {
        FILE *log = strcmp(*words, "--log") == 0 && words[1] ? fopen(words[1], "a") : NULL;
        if (log) fprintf(log, "{\"level\": \"error\", \"msg\": \"numalaunch-runc: %s\"}\n", reason);
    }
    return REFUSED;
}

int main(int argc, char **argv) {
    char *link = format("%s/etc/runtime", own_folder()), *named = realpath(link, NULL);
    struct stat found;
    /* Never runc in its place, since the operator's choice may be what isolates the container. */
    if (lstat(link, &found) == 0 && (!named || strcmp(named, format("%s/numalaunch-runc", own_folder())) == 0))
        return refuse(argv, "etc/runtime in its folder leads to no other runtime; link it to one, or remove it");

    int status = argc > 1 && may_create(argv + 1) ? run_python("runtime", argv + 1) : 0;
    if (status == REFUSED) return REFUSED;
    if (status != 0 && is_strict(argv))
        return refuse(argv, "its Python failed, and NUMALAUNCH_STRICT is set; build its folder again");
    if (status != 0)
        fputs("numalaunch: warning: the container starts without a plan: the runtime's Python failed; build its"
              " folder again [not-planned]\n", stderr);

    argv[0] = named ? named : "runc";
    execvp(argv[0], argv);
    if (named) return refuse(argv, "etc/runtime in its folder cannot be run; link it to a runtime, such as crun");
    /* Podman gives a runtime no PATH. */
    for (char **path = (char *[]){"/usr/local/sbin/runc", "/usr/local/bin/runc", "/usr/sbin/runc", NULL}; *path; path++)
        execv(*path, argv);
    return refuse(argv, "runc is not on PATH; install it, or link etc/runtime in its folder to another runtime");
}

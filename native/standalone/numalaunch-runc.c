/* The OCI runtime. It lets deploy/runtime/ edit a new container's config, and then becomes the real runtime. */
#include "python.h"

/* The variable that lists the folders of ours that a call has passed through. */
#define MARKS "_NUMALAUNCH_RUNTIMES"

static bool has_word(char **words, const char *wanted) {
    for (; *words; words++)
        if (strcmp(*words, wanted) == 0) return true;
    return false;
}

/* These two are only a first look, which spares every other call a Python. */
static bool may_create(char **words) { return has_word(words, "create") || has_word(words, "run"); }

static bool may_update(char **words) {
    return has_word(words, "update") && !has_word(words, "exec") && !may_create(words);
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

/* Let Python edit the config of a container that is being created. Return false if the container must not start. */
static bool prepare_container(char **argv) {
    const char *damaged = first_damaged_file();
    int status = damaged ? -1 : run_python("runtime", argv + 1);
    if (status == 0) return true;
    if (status == REFUSED) return false;
    const char *reason = damaged ? format("%s in the runtime's folder is missing or cut off", damaged)
                                 : "the runtime's Python failed";
    if (is_strict(argv)) {
        refuse(argv, format("%s, and NUMALAUNCH_STRICT is set; install the folder again", reason));
        return false;
    }
    fprintf(stderr, "numalaunch: warning: the container starts without a plan: %s; install the folder again"
            " [not-planned]\n", reason);
    return true;
}

/* Return whether the inner runtime has called this one in its turn, as NVIDIA's does once its installer has taken the
 * engine's default runtime for its own inner one. Otherwise leave a mark by which such a call is known. */
static bool is_called_back(void) {
    const char *passed = getenv(MARKS) ? getenv(MARKS) : "";
    const char *mark = format("[%s]", own_folder());
    if (strstr(passed, mark)) return true;
    setenv(MARKS, format("%s%s", passed, mark), true);
    return false;
}

/* Return the path that the operator wrote. A runtime may act on its own name: crun, called through the link krun, puts
 * the container in a virtual machine. So only the setting's own link is followed. */
static char *named_runtime(char *setting) {
    char target[PATH_MAX] = "";
    if (readlink(setting, target, sizeof target - 1) < 0) return setting;
    return *target == '/' ? format("%s", target) : format("%s/etc/%s", own_folder(), target);
}

static bool leads_to_another_program(const char *setting) {
    char *real = realpath(setting, NULL);
    return real && strcmp(real, format("%s/numalaunch-runc", own_folder())) != 0;
}

static int become_runc(char **argv) {
    argv[0] = "runc";
    execvp(argv[0], argv);
    /* Podman gives a runtime no PATH. */
    for (char **path = (char *[]){"/usr/local/sbin/runc", "/usr/local/bin/runc", "/usr/sbin/runc", NULL}; *path; path++)
        execv(*path, argv);
    return refuse(argv, "runc is not on PATH; install it, or link etc/runtime in its folder to another runtime");
}

static int become_named_runtime(char *setting, char **argv) {
    argv[0] = named_runtime(setting);
    execvp(argv[0], argv);
    return refuse(argv, "etc/runtime in its folder cannot be run; link it to a runtime, such as crun");
}

/* Return in a child, which goes on to the inner runtime. Once that has changed the container's limits, this process
 * lets Python move the container's lease to its new cpuset, and exits as the child did. */
static void follow_update(char **argv) {
    signal(SIGCHLD, SIG_DFL); /* where it is ignored, the status would be lost */
    pid_t child = fork();
    if (child <= 0) return;
    int status;
    if (waitpid(child, &status, 0) != child || !WIFEXITED(status)) exit(EXIT_FAILURE);
    unsetenv(MARKS); /* its Python asks this very program for the container's state */
    if (WEXITSTATUS(status) == 0) run_python("updated", argv + 1);
    exit(WEXITSTATUS(status));
}

int main(int argc, char **argv) {
    /* The hook of a container with a lease. A hook that fails would stop the container, so this one never does. */
    if (argc == 3 && strcmp(argv[1], "--created") == 0) {
        run_python("created", argv + 2);
        return EXIT_SUCCESS;
    }
    if (is_called_back()) return become_runc(argv);

    char *setting = format("%s/etc/runtime", own_folder());
    struct stat found;
    bool is_named = lstat(setting, &found) == 0;
    /* Never runc in its place, since the operator's choice may be what isolates the container. */
    if (is_named && !leads_to_another_program(setting))
        return refuse(argv, "etc/runtime in its folder leads to no other runtime; link it to one, or remove it");

    if (argc > 1 && may_create(argv + 1) && !prepare_container(argv)) return REFUSED;
    if (argc > 1 && may_update(argv + 1)) follow_update(argv);

    return is_named ? become_named_runtime(setting, argv) : become_runc(argv);
}

/* Starting the standalone folder's Python, which both of its programs do. */
#include "folder.h"

#include <signal.h>
#include <sys/wait.h>

enum { PATIENCE_SECONDS = 60 };

static const char *const YES[] = {"1", "true", "yes", "on", NULL};

static size_t count(char **words) {
    size_t length = 0;
    while (words[length]) length++;
    return length;
}

static bool is_ignored(int number) {
    struct sigaction action;
    return sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_IGN;
}

/* Become the folder's Python, with `role` and then `words` as the arguments of standalone_main.py, or return.
 * Each variable gets a ~ before its name, which hides it from the loader, the C library and Python alike. */
static void exec_python(char *role, char **words) {
    char *folder = own_folder();
    char *start[] = {
        format("%s/lib/numalaunch-ld", folder), "--inhibit-cache", "--library-path", "$ORIGIN/../lib",
        format("%s/bin/python3", folder), "-I", "-S", "-B", "-X", "utf8", format("%s/packages", folder), role,
    };
    size_t fixed = sizeof start / sizeof *start, variables = count(environ);
    char **command = calloc(fixed + count(words) + 1, sizeof *command), **env = calloc(variables + 4, sizeof *env);
    if (!command || !env) return;
    memcpy(command, start, sizeof start);
    memcpy(command + fixed, words, count(words) * sizeof *words);
    for (size_t index = 0; index < variables; index++) env[index] = format("~%s", environ[index]);
    env[variables] = format("_NUMALAUNCH_STANDALONE=%s", folder);
    env[variables + 1] = "LC_ALL=C"; /* or Python would load a locale from the image */
    env[variables + 2] = format("_NUMALAUNCH_IGNORED=%s %s", is_ignored(SIGPIPE) ? "SIGPIPE" : "",
                                is_ignored(SIGXFSZ) ? "SIGXFSZ" : ""); /* Python ignores both, and forgets what was */
    execve(command[0], command, env);
}

/* Run that Python as a child, for a limited time. Return its exit code, or -1 if it has none. */
static int run_python(char *role, char **words) {
    void (*on_child)(int) = signal(SIGCHLD, SIG_DFL); /* where it is ignored, the status would be lost */
    int status;
    pid_t child = fork();
    if (child == 0) {
        alarm(PATIENCE_SECONDS);
        exec_python(role, words);
        _exit(CANNOT_RUN);
    }
    bool exited = child > 0 && waitpid(child, &status, 0) == child && WIFEXITED(status);
    signal(SIGCHLD, on_child);
    return exited ? WEXITSTATUS(status) : -1;
}

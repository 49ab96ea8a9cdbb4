/* The standalone launcher's front end. `--from-runtime COMMAND...` is how numalaunch-runc starts a container.
 * `--verify-folder` prints the build's name if the folder is whole. */
#include "python.h"

#include <elf.h>
#include <link.h>

extern const ElfW(Ehdr) __ehdr_start; /* this program's own header, from the linker */

/* PID 1 loses a signal that it has no handler for, so these wait until the launcher has one. */
static sigset_t hold_stop_signals(void) {
    sigset_t held, before;
    sigemptyset(&held);
    if (getpid() == 1) {
        sigaddset(&held, SIGTERM);
        sigaddset(&held, SIGINT);
    }
    sigprocmask(SIG_BLOCK, &held, &before);
    return before;
}

static bool is_program(const char *path) {
    struct stat found;
    return stat(path, &found) == 0 && S_ISREG(found.st_mode) && found.st_mode & 0111;
}

/* The file that runc would have started, or NULL. */
static char *find_program(char *name) {
    if (strchr(name, '/')) return name;
    char *folders = format("%s", getenv("PATH") ? getenv("PATH") : "/bin:/usr/bin");
    for (char *folder; (folder = strsep(&folders, ":"));) {
        char *path = format("%s/%s", *folder ? folder : ".", name);
        if (is_program(path)) return path;
    }
    return NULL;
}

/* Whether the file is for another architecture or in an unknown format. A script counts as its interpreter does. */
static bool is_foreign(const char *path, int interpreters_left) {
    union { ElfW(Ehdr) elf; char text[256]; } head = {0};
    int file = is_program(path) ? open(path, O_RDONLY) : -1;
    if (file < 0) return false;
    ssize_t length = read(file, head.text, sizeof head.text - 1);
    close(file);
    if (length > 2 && strncmp(head.text, "#!", 2) == 0) {
        char *interpreter = strtok(head.text + 2, " \t\n");
        return interpreter && interpreters_left && is_foreign(interpreter, interpreters_left - 1);
    }
    return memcmp(head.elf.e_ident, __ehdr_start.e_ident, EI_VERSION) || head.elf.e_machine != __ehdr_start.e_machine;
}

static bool is_strict(void) {
    const char *value = getenv("NUMALAUNCH_STRICT");
    for (const char *const *yes = YES; value && *yes; yes++)
        if (strcasecmp(value, *yes) == 0) return true;
    return false;
}

/* Become the launcher, or return why not. There is no way back from an exec, so only a launcher that is whole, and has
 * just run in this container, may replace this process. */
static const char *try_launcher(char **command) {
    const char *damaged = first_damaged_file();
    if (damaged) return format("%s/%s is missing or cut off", own_folder(), damaged);
    sigset_t before = hold_stop_signals();
    if (run_python("container", (char *[]){NULL}) == 0) exec_python("container", command);
    sigprocmask(SIG_SETMASK, &before, NULL);
    return "the launcher does not run in it";
}

/* Start a container's command behind the launcher, or else as runc would have. */
static int start_container(char **command) {
    char *program = find_program(command[0]);
    if (program && is_program(program) && !is_foreign(program, 4)) {
        const char *reason = try_launcher(command);
        if (is_strict()) {
            fprintf(stderr, "numalaunch: the container has no plan, and NUMALAUNCH_STRICT is set: %s\n", reason);
            return REFUSED;
        }
        fprintf(stderr, "numalaunch: warning: the container starts without a plan: %s [not-planned]\n", reason);
    }
    if (program) execv(program, command);
    int error = program ? errno : ENOENT;
    fprintf(stderr, "exec %s: %s\n", command[0], program ? strerror(error) : "executable file not found in $PATH");
    return error == ENOENT ? NOT_FOUND : error == EACCES ? CANNOT_RUN : EXIT_FAILURE; /* as Docker would */
}

static void require_whole_folder(void) {
    const char *damaged = first_damaged_file();
    if (!damaged) return;
    fprintf(stderr, "numalaunch: %s/%s is missing or cut off; copy the whole folder again\n", own_folder(), damaged);
    exit(REFUSED);
}

int main(int argc, char **argv) {
    if (argc > 2 && strcmp(argv[1], "--from-runtime") == 0) return start_container(argv + 2);
    if (argc == 2 && strcmp(argv[1], "--verify-folder") == 0) {
        require_whole_folder();
        puts(build_name);
        return EXIT_SUCCESS;
    }
    if (argc == 2 && strcmp(argv[1], "--version") == 0) require_whole_folder();
    hold_stop_signals();
    exec_python("launcher", argv + 1);
    const char *reason = strerror(errno);
    fprintf(stderr, "numalaunch: cannot start the Python in %s (%s); mount or copy the whole folder that"
            " scripts/build-standalone wrote\n", own_folder(), reason);
    return REFUSED;
}

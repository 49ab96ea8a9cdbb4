/* Stands in for a compiled server: prints how it was started, as JSON, then exits 7 on SIGTERM. */
#define _GNU_SOURCE
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static void print_list(const char *name, char **words) {
    printf("\"%s\": [", name);
    for (char **word = words; *word; word++) {
        printf(word == words ? "\"" : ", \"");
        for (unsigned char *at = (unsigned char *)*word; *at; at++)
            printf(*at < ' ' || *at > '~' || strchr("\"\\", *at) ? "\\u%04x" : "%c", *at);
        printf("\"");
    }
    printf("], ");
}

static void stop(int number) { _exit(7); }

int main(int argc, char **argv) {
    char policy[64] = "";
    cpu_set_t cpus;
    sigset_t blocked;
    int held = 0;
    FILE *maps = fopen("/proc/self/numa_maps", "r");
    if (maps) fscanf(maps, "%*s %63s", policy);
    sched_getaffinity(0, sizeof cpus, &cpus);
    sigprocmask(SIG_BLOCK, NULL, &blocked);
    for (int number = 1; number < 32; number++) {
        struct sigaction action;
        sigaction(number, NULL, &action);
        held += sigismember(&blocked, number) || action.sa_handler == SIG_IGN;
    }
    signal(SIGTERM, stop);

    printf("{");
    print_list("argv", argv);
    print_list("env", environ);
    printf("\"affinity\": [");
    for (int cpu = 0, found = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &cpus)) printf(found++ ? ", %d" : "%d", cpu);
    printf("], \"pid\": %d, \"uid\": %d, \"policy\": \"%s\", \"held_signals\": %d}\n", getpid(), getuid(), policy, held);
    fflush(stdout);
    for (;;) pause();
}

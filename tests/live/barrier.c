/* An OpenMP team that works and meets at a barrier for ever, as a decode loop does. */
#include <stdio.h>

int main(void) {
#pragma omp parallel
    {
#pragma omp single
        {
            puts("ready");
            fflush(stdout);
        }
        for (;;) {
            for (volatile int step = 0; step < 100000; step++) {
            }
#pragma omp barrier
        }
    }
}

// Calls a function of a library of kernels, for tests under an emulator: call_library LIBRARY FUNCTION ARGUMENT...
// An argument is a number; FILE+OFFSET, for an address in that file; or a list of those, each ended by a comma, for an
// array of them. The starter of threads and their number are added.
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static long parse(char* text) {
    if (strchr(text, ',')) {
        long *array = (long*)calloc(strlen(text), sizeof(long)), *next = array;
        for (char* item = strtok(text, ","); item; item = strtok(nullptr, ",")) *next++ = parse(item);
        return (long)array;
    }
    char* plus = strrchr(text, '+');
    if (!plus) return atol(text);
    *plus = 0;
    int file = open(text, O_RDWR);
    return (long)mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) + atol(plus + 1);
}

static void run_on_two_threads(void* (*work)(void*), void* argument, unsigned, unsigned) {
    pthread_t other;
    pthread_create(&other, nullptr, work, argument);
    work(argument);
    pthread_join(other, nullptr);
}

int main(int count, char** words) {
    long a[9] = {};
    for (int i = 3; i < count; i++) a[i - 3] = parse(words[i]);
    a[count - 3] = (long)run_on_two_threads, a[count - 2] = 2;
    auto function = (int (*)(long, long, long, long, long, long, long, long, long))dlsym(dlopen(words[1], RTLD_NOW), words[2]);
    return function(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8]);
}

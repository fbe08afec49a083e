// Threads that are held in the middle of a call, as by a page fault or a busy core.
#pragma once

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>

#include "tests/mpi/tests.h"

// Sequence numbers of 16 bits come round within this many messages.
enum { kLap = 70000 };

// Counts the messages that could pass a held thread.
extern atomic_long overtaken;
// Returns once that is a lap ahead, or has stood still for `patience` seconds.
void hold_for_a_lap(double patience);

pthread_t start_thread(void* (*work)(void*), intptr_t argument);
void handle_signal(int number, void (*handler)(int), struct sigaction* previous);

void hold_at_random(void);

// Open MPI 5.0's installed headers include three files of its pthreads layer that it never
// installs. This stands in for them: the types fix the layout of its structures, and its inline
// functions call the rest.
#pragma once

#include <pthread.h>
#include <sched.h>

// NOLINTBEGIN: the names are Open MPI's
using opal_thread_internal_mutex_t = pthread_mutex_t;
using opal_thread_internal_cond_t = pthread_cond_t;
using opal_tsd_key_t = pthread_key_t;

#define opal_thread_internal_mutex_lock pthread_mutex_lock
#define opal_thread_internal_mutex_unlock pthread_mutex_unlock
#define opal_thread_internal_mutex_trylock(mutex) (pthread_mutex_trylock(mutex) != 0)
#define opal_thread_internal_mutex_destroy pthread_mutex_destroy
#define opal_thread_internal_cond_init(condition) pthread_cond_init(condition, nullptr)
#define opal_thread_internal_cond_signal pthread_cond_signal
#define opal_thread_internal_cond_destroy pthread_cond_destroy
#define opal_tsd_get(key, result) (*(result) = pthread_getspecific(key))

inline int opal_thread_internal_mutex_init(pthread_mutex_t* mutex, bool recursive) {
    const pthread_mutex_t plain = PTHREAD_MUTEX_INITIALIZER;
    const pthread_mutex_t reentrant = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    *mutex = recursive ? reentrant : plain;
    return 0;
}

static inline void opal_thread_yield() { sched_yield(); }
// NOLINTEND

// The CPU kernels, written once over the vector type that avx2.c, avx512.c or neon.c defines.
//
// Activations are float32 and row-major. Every sum runs in one order, fixed by the model's shape and
// the token's position, so a token's result never depends on its step's other rows or on the number
// of threads. Nothing here allocates or fails: the caller brings all memory and checks all shapes.

#include "attention.h"
#include "experts.h"
#include "linear.h"
#include "lora.h"
#include "recurrent.h"
#include "rowwise.h"

enum {
    LINEAR, GROUPED_LINEAR, LINEAR_BY_HEAD, ADD_GROUPED, ATTENTION, CONVOLVE, DELTA_RULE, PACK,
    ROUTE, MEAN_SQUARES,
    // The work of these is in proportion to their results.
    EMBED, ADD, ADD_NORM, ACTIVATE, GATE, WEIGHTED_SUM, AFFINE, COLUMNS, JOIN, WIDE_NORM,
};  // as in library.py

typedef struct {
    int64_t kernel, rows, width;  // of `out`
    int64_t count, option;        // `make_call` shows what each kernel takes them for
    const void *operand;          // the kernel's own structure
    void *x, *y, *scratch, *out;
} Call;  // as in library.py

static void make_call(Worker *t, const Call *c, const Step *step) {
    int64_t rows = c->rows, width = c->width;
    const void *own = c->operand;
    void *x = c->x, *y = c->y, *out = c->out;
    switch (c->kernel) {
    case LINEAR: linear(t, own, x, c->scratch, out, rows); break;
    case GROUPED_LINEAR: grouped_linear(t, own, c->count, x, y, c->scratch, out, rows); break;
    case LINEAR_BY_HEAD: grouped_linear(t, own, 1, x, NULL, c->scratch, out, rows * c->count); break;
    case ADD_GROUPED: add_grouped(t, own, x, y, c->scratch, out, rows); break;
    case ATTENTION: attention(t, own, step, x, c->scratch, out); break;
    case CONVOLVE: convolve(t, own, step, x, out); break;
    case DELTA_RULE: delta_rule(t, own, step, x, y, c->scratch, out); break;
    case PACK: pack_panels(t, own, x, out, c->option, rows); break;
    case EMBED: embed(t, own, x, out, rows); break;
    case ADD: add(t, x, y, out, rows, width); break;
    case ADD_NORM: add_norm(t, own, x, y, out, rows * c->count); break;
    case ACTIVATE: activate(t, c->option, c->count, x, out, rows, width); break;
    case GATE: gate(t, c->option, c->count, x, y, out, rows, width); break;
    case ROUTE: route(t, own, x, y, out, rows, width); break;
    case WEIGHTED_SUM: weighted_sum(t, c->count, x, y, out, rows, width); break;
    case AFFINE: affine(t, ((const float **)own)[0], ((const float **)own)[1], x, out, rows, width); break;
    case COLUMNS: copy_rows(t, (float *)x + c->option, c->count, out, width, rows, width); break;
    case JOIN: join(t, x, c->option, y, out, rows * c->count, width / c->count); break;
    case MEAN_SQUARES: mean_squares(t, own, x, out, rows); break;
    case WIDE_NORM: wide_norm(t, own, x, y, out, rows); break;
    }
}

typedef struct {
    const Call *calls, *end;
    const Step *step;
    Phase *phases;
    int64_t threads;
    _Atomic int32_t arrived, sleepers;
} Job;

// torch's GOMP_parallel. Its threads are borrowed through that, so no OpenMP is compiled in.
void (*parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
int64_t *task_times;  // with it, the calling thread does every task, and times them: see Worker

static void work(void *given) {
    Job *job = given;
    Worker own = {job->threads, job->arrived++, job->phases, &job->sleepers, .times = task_times};
    for (const Call *c = job->calls; c < job->end; c++) make_call(&own, c, job->step);
    if (own.times) task_times = own.times;
}

void run(const Call *calls, int64_t count, const Step *step, int64_t threads) {
    Phase phases[count * MOST_PHASES + 1];
    memset(phases, 0, sizeof phases);
    Job job = {calls, calls + count, step, phases, threads};
    int is_small = count == 1 && calls->kernel >= EMBED && calls->rows * calls->width < 4 * TASK_VALUES;
    if (parallel && threads > 1 && !is_small && !task_times) parallel(work, &job, threads, 0);
    else work(&job);
}

int panel_width(void) { return PANEL; }
int tile_rows(void) { return TILE_ROWS; }

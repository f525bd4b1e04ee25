/* What the manual's C snippets take for granted. SNIPPET names the file of one snippet. */
#include <infiniband/verbs.h>

void fill(char *buffer, int block);
void post_write(struct ibv_qp *qp, char *buffer, uint64_t wr_id);
void wait_for_completions(struct ibv_cq *cq, int count);

void snippet(struct ibv_qp *qp, struct ibv_cq *cq, char *buffer, char **buffers) {
#include SNIPPET
}

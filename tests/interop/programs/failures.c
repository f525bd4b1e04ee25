/* Several devices and injected failures, under `ferroce run --devices 2`. Each case injects into its own process. */
#include "cm.h"
#include "verbs.h"

#define SECOND "127.254.0.1"

static struct ibv_context *first;
static struct ibv_cq *first_cq;
static struct ibv_mr *first_mr;

static void inject(const char *words) {
    char command[200];
    snprintf(command, sizeof command, "./ferroce inject %s -d soft1 --pid %d >/dev/null", words, getpid());
    OK(system(command));
}

static void open_at(int index) {
    int count;
    struct ibv_device **list = MADE(ibv_get_device_list(&count));
    EQUAL(count, 2);
    context = MADE(ibv_open_device(list[index]));
    ibv_free_device_list(list);
    pd = MADE(ibv_alloc_pd(context));
    cq = MADE(ibv_create_cq(context, 1024, NULL, NULL, 0));
    mr = MADE(ibv_reg_mr(pd, memory, sizeof memory, ANY_ACCESS));
}

/* `b` is on soft0. `a` and the other globals of verbs.h are on soft1. */
static void open_across(void) {
    static union ibv_gid gids[2];
    open_at(0), first = context, first_cq = cq, first_mr = mr;
    struct ibv_qp_init_attr_ex attr = wanted(IBV_QPT_RC, 8);
    b = MADE(ibv_create_qp_ex(context, &attr));
    open_at(1), attr = wanted(IBV_QPT_RC, 8);
    a = MADE(ibv_create_qp_ex(context, &attr));
    OK(ibv_query_gid(first, 1, 0, &gids[0]) || ibv_query_gid(context, 1, 0, &gids[1]));
    CHECK(memcmp(&gids[0], &gids[1], sizeof *gids));
    peer_gid = &gids[0], bring_up(a, b->qp_num);
    peer_gid = &gids[1], bring_up(b, a->qp_num);
}

static enum ibv_wc_status write_from_first(void) {
    struct ibv_mr *second = mr;
    mr = first_mr;
    OK(post(b, IBV_WR_RDMA_WRITE, 1, target, second->rkey));
    mr = second;
    return next_completion(first_cq).status;
}

static int file_starts(const char *path, const char *start) {
    char text[128];
    snprintf(text, sizeof text, "/sys/class/infiniband/%s", path);
    FILE *file = MADE(fopen(text, "r"));
    CHECK(fgets(text, sizeof text, file) && !fclose(file));
    return !strncmp(text, start, strlen(start));
}

static enum ibv_port_state state_now(struct ibv_context *of) {
    struct ibv_port_attr port;
    OK(ibv_query_port(of, 1, &port));
    return port.state;
}

static void expect_async(enum ibv_event_type type) {
    struct ibv_async_event event = next_async(type);
    ibv_ack_async_event(&event);
}

static void devices_differ_and_reach_each_other(void) {
    open_across();
    CHECK(ibv_get_device_guid(first->device) != ibv_get_device_guid(context->device));
    CHECK(!strcmp(context->device->name, "soft1") && file_starts("soft1/device/infiniband_verbs/uverbs1/ibdev", "soft1"));
    OK(write_to(target, first_mr->rkey) || write_from_first());
    CHECK(!file_starts("soft1/ports/1/hw_counters/requests", "0"));
}

static void a_port_goes_down_and_comes_back(void) {
    open_across(), inject("port-down"), expect_async(IBV_EVENT_PORT_ERR);
    CHECK(state_now(context) == IBV_PORT_DOWN && state_now(MADE(ibv_open_device(context->device))) == IBV_PORT_DOWN);
    CHECK(state_now(first) == IBV_PORT_ACTIVE && !is_readable(first->async_fd, 0));
    CHECK(file_starts("soft1/ports/1/state", "1: DOWN") && file_starts("soft0/ports/1/state", "4: ACTIVE"));
    EQUAL(write_from_first(), IBV_WC_RETRY_EXC_ERR);
    EQUAL(write_to(target, first_mr->rkey), IBV_WC_RETRY_EXC_ERR);
    inject("port-up"), expect_async(IBV_EVENT_PORT_ACTIVE);
    CHECK(state_now(context) == IBV_PORT_ACTIVE && file_starts("soft1/ports/1/state", "4: ACTIVE"));
    open_across();
    OK(write_to(target, first_mr->rkey));
}

static void a_stall_holds_a_request_until_the_device_resumes(void) {
    open_across(), inject("stall");
    OK(post(a, IBV_WR_RDMA_WRITE, 5, target, first_mr->rkey));
    /* This is longer than the retries take. */
    usleep(700000);
    CHECK(!ibv_poll_cq(cq, 1, &(struct ibv_wc){0}) && !is_readable(context->async_fd, 0));
    char command[200];
    snprintf(command, sizeof command, "./ferroce explain %d --json | grep -q 'injected: stall'", getpid());
    OK(system(command));
    inject("resume");
    COMPLETES(5);
}

static void queues_fail_and_gids_change(void) {
    char words[64];
    open_across(), receive(a, 3), inject("gid-change"), expect_async(IBV_EVENT_GID_CHANGE);
    snprintf(words, sizeof words, "qp-fatal --qp %#x", a->qp_num);
    inject(words), expect_async(IBV_EVENT_QP_FATAL);
    CHECK(next_completion(cq).status == IBV_WC_WR_FLUSH_ERR && state_of(a) == IBV_QPS_ERR && state_of(b) == IBV_QPS_RTS);
    inject("cq-error"), expect_async(IBV_EVENT_CQ_ERR);
    CHECK(ibv_poll_cq(cq, 1, &(struct ibv_wc){0}) < 0 && !ibv_poll_cq(first_cq, 1, &(struct ibv_wc){0}));
}

static void a_failed_device_flushes_and_leaves_the_list(void) {
    int count;
    open_across(), receive(a, 3), inject("device-fatal"), expect_async(IBV_EVENT_DEVICE_FATAL);
    EQUAL(next_completion(cq).status, IBV_WC_WR_FLUSH_ERR);
    EQUAL(write_from_first(), IBV_WC_RETRY_EXC_ERR);
    GIVES_NULL(ibv_alloc_pd(context), EIO);
    EQUAL(ibv_query_port(context, 1, &(struct ibv_port_attr){0}), EIO);
    GIVES_NULL(ibv_open_device(context->device), ENODEV);
    ibv_free_device_list(MADE(ibv_get_device_list(&count)));
    EQUAL(count, 1);
    OK(ibv_destroy_qp(a) || ibv_dereg_mr(mr) || ibv_destroy_cq(cq) || ibv_dealloc_pd(pd) || ibv_close_device(context));
}

static void a_wildcard_listener_serves_each_device_by_its_address(void) {
    __be16 port = listen_at("0.0.0.0", RDMA_PS_TCP);
    for (int index = 0; index < 2; index++) {
        connect_to(index ? SECOND : "127.0.0.1", port), carries(client, server);
        CHECK(client->verbs == server->verbs && !strcmp(server->verbs->device->name, index ? "soft1" : "soft0"));
    }
    inject("port-down");
    OK(rdma_resolve_addr(new_id(&active, RDMA_PS_TCP), NULL, address(SECOND, port), 2000));
    EXPECT(active, ADDR_ERROR);
    connect_to("127.0.0.1", port), carries(client, server);
}

static void a_failed_device_is_removed_from_its_ids(void) {
    __be16 port = listen_at("0.0.0.0", RDMA_PS_TCP);
    client = new_id(&active, RDMA_PS_TCP);
    OK(rdma_resolve_addr(client, address("127.0.0.1", 0), address(SECOND, port), 2000));
    EXPECT(active, ADDR_RESOLVED);
    OK(rdma_resolve_route(client, 2000));
    EXPECT(active, ROUTE_RESOLVED);
    add_qp(client);
    OK(rdma_connect(client, NULL));
    accept_request();
    EXPECT(active, ESTABLISHED);
    EXPECT(passive, ESTABLISHED);
    CHECK(client->verbs != server->verbs), carries(client, server), inject("device-fatal");
    EXPECT(passive, DEVICE_REMOVAL);
    EXPECT(active, DISCONNECTED);
    rdma_destroy_qp(server);
    OK(rdma_destroy_id(server));
    connect_to("127.0.0.1", port);
}

static void events_come_by_the_schedule(void) {
    setenv("FERROCE_INJECT", "qp-fatal soft1 after 2 requests; gid-change soft0 at 50ms", 1);
    open_across();
    OK(write_to(target, first_mr->rkey) || write_from_first() || is_readable(context->async_fd, 0));
    OK(post(a, IBV_WR_RDMA_WRITE, 5, target, first_mr->rkey));
    expect_async(IBV_EVENT_QP_FATAL), context = first, expect_async(IBV_EVENT_GID_CHANGE);
}

static void a_scheduled_event_reaches_each_opening_of_its_device(void) {
    setenv("FERROCE_INJECT", "port-down soft1 after 1 requests", 1);
    open_at(1);
    struct ibv_context *idle = context;
    open_across();
    OK(post(a, IBV_WR_RDMA_WRITE, 5, target, first_mr->rkey));
    expect_async(IBV_EVENT_PORT_ERR), context = idle, expect_async(IBV_EVENT_PORT_ERR);
}

#define MADE_AT_SECOND_TRY(call, number) ({ GIVES_NULL(call, number); MADE(call); })
#define DONE_AT_SECOND_TRY(call, number) do { EQUAL(call, number); OK(call); } while (0)

static void each_verb_fails_once(void) {
    setenv("FERROCE_FAIL", "alloc_pd:2 ; reg_mr:2;alloc_mw:1;create_comp_channel:1;create_cq:2;create_srq:1;create_qp:1;"
           "create_ah:1;modify_qp:1;post_send:1;post_recv:1;post_srq_recv:1", 1);
    open_at(1);
    struct ibv_qp_init_attr_ex attr = wanted(IBV_QPT_RC, 8);
    struct ibv_srq_init_attr shared = {.attr = {8, 1, 0}};
    struct ibv_ah_attr path = to_this_host();
    struct ibv_qp_attr init = {.qp_state = IBV_QPS_INIT, .port_num = 1};
    struct ibv_recv_wr empty = {0}, *bad;
    MADE_AT_SECOND_TRY(ibv_alloc_pd(context), ENOMEM);
    MADE_AT_SECOND_TRY(ibv_reg_mr(pd, memory, 8, 0), ENOMEM);
    MADE_AT_SECOND_TRY(ibv_alloc_mw(pd, IBV_MW_TYPE_2), ENOMEM);
    MADE_AT_SECOND_TRY(ibv_create_comp_channel(context), EMFILE);
    MADE_AT_SECOND_TRY(ibv_create_cq(context, 8, NULL, NULL, 0), ENOMEM);
    MADE_AT_SECOND_TRY(ibv_create_ah(pd, &path), ETIMEDOUT);
    struct ibv_srq *srq = MADE_AT_SECOND_TRY(ibv_create_srq(pd, &shared), ENOMEM);
    a = MADE_AT_SECOND_TRY(ibv_create_qp_ex(context, &attr), ENOMEM);
    DONE_AT_SECOND_TRY(ibv_modify_qp(a, &init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS), ETIMEDOUT);
    bring_up(a, a->qp_num);
    DONE_AT_SECOND_TRY(ibv_post_srq_recv(srq, &empty, &bad), ENOMEM);
    DONE_AT_SECOND_TRY(ibv_post_recv(a, &empty, &bad), ENOMEM);
    EQUAL(post(a, IBV_WR_RDMA_WRITE, 1, target, mr->rkey), ENOMEM);
    OK(write_to(target, mr->rkey));
}

static void each_step_of_a_connection_fails_once(void) {
    setenv("FERROCE_FAIL", "rdma_listen:1,rdma_connect:1,rdma_accept:1", 1);
    listener = new_id(&passive, RDMA_PS_TCP);
    OK(rdma_bind_addr(listener, address(SECOND, 0)));
    GIVES_MINUS_ONE(rdma_listen(listener, 1), EADDRINUSE);
    OK(rdma_listen(listener, 1));
    resolve(SECOND, rdma_get_src_port(listener), RDMA_PS_TCP), add_qp(client);
    GIVES_MINUS_ONE(rdma_connect(client, NULL), ENOMEM);
    OK(rdma_connect(client, NULL));
    take_request(), add_qp(server);
    GIVES_MINUS_ONE(rdma_accept(server, NULL), ENOMEM);
    EXPECT(active, REJECTED);
}

MAIN(CASE(devices_differ_and_reach_each_other), CASE(a_port_goes_down_and_comes_back),
     CASE(a_stall_holds_a_request_until_the_device_resumes), CASE(queues_fail_and_gids_change),
     CASE(a_failed_device_flushes_and_leaves_the_list), CASE(a_wildcard_listener_serves_each_device_by_its_address),
     CASE(a_failed_device_is_removed_from_its_ids), CASE(events_come_by_the_schedule), CASE(each_verb_fails_once),
     CASE(each_step_of_a_connection_fails_once), CASE(a_scheduled_event_reaches_each_opening_of_its_device))

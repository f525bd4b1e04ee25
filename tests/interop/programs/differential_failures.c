/* Prints what a program sees of a port that goes down, of a GID change, and of its device's removal.
 * The arguments are the device's address, and the shell commands that cause port-down, port-up, gid-change and
 * device-fatal. `differential` compares the output on rxe with the output on the soft NIC. */
#include "cm.h"
#include "verbs.h"

/* Prints each kind of event once. Linux changes the GID table together with the link, so that event is left out. */
static void cause(const char *name, const char *command, enum ibv_event_type awaited) {
    struct ibv_async_event event;
    OK(system(command));
    do {
        OK(ibv_get_async_event(context, &event));
        ibv_ack_async_event(&event);
        if (event.event_type != IBV_EVENT_GID_CHANGE || awaited == IBV_EVENT_GID_CHANGE)
            printf("%s: %s\n", name, ibv_event_type_str(event.event_type));
    } while (event.event_type != awaited);
}

static void show_port(void) {
    char text[128];
    struct ibv_port_attr port;
    OK(ibv_query_port(context, 1, &port));
    snprintf(text, sizeof text, "/sys/class/infiniband/%s/ports/1/state", context->device->name);
    FILE *file = MADE(fopen(text, "r"));
    CHECK(fgets(text, sizeof text, file) && !fclose(file));
    printf("state %d, physical state %d, CM events %d, sysfs %s", port.state, port.phys_state, is_readable(active->fd, 100), text);
}

int main(int argc, char **argv) {
    EQUAL(argc, 6);
    alarm(DEADLINE_SECONDS), setvbuf(stdout, NULL, _IOLBF, 0);
    connect_to(argv[1], listen_at(argv[1], RDMA_PS_TCP));
    context = MADE(ibv_open_device(client->verbs->device));
    cause("gid-change", argv[4], IBV_EVENT_GID_CHANGE), show_port(), carries(client, server);
    /* rxe also fails every queue pair here. An adapter does not, so the queue pairs are not compared. */
    cause("port-down", argv[2], IBV_EVENT_PORT_ERR), show_port();
    cause("port-up", argv[3], IBV_EVENT_PORT_ACTIVE), show_port();

    /* rxe cannot take its contexts from a program, so only the connection manager reports the removal. */
    OK(system(argv[5]));
    int removals = 0;
    for (struct rdma_cm_event *event; removals < 3; rdma_ack_cm_event(event)) {
        OK(rdma_get_cm_event(removals ? passive : active, &event));
        removals += event->event == RDMA_CM_EVENT_DEVICE_REMOVAL;
    }
    printf("all three ids are told of the removal\n");
    return 0;
}
